"""Choosing how to quantize: the candidates, their trials, and the order in which they are tried."""
