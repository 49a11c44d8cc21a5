"""Choosing how to quantize a model in memory. optimize.py has the whole order."""
