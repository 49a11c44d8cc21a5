"""Deciding what to quantize and how, writing it into the graph, and measuring the result."""
