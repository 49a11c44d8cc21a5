"""Reading, checking and rewriting ONNX graphs."""
