"""Exact, mergeable statistics and the ranges derived from them."""
