"""Calibrant: checked, reduced-precision TensorRT engines from an ONNX model and sample data."""

__version__ = "0.1.0"
