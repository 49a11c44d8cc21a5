"""Spoilt inputs for the parsers that we wrote. `benchmarks.fuzz` runs them."""
