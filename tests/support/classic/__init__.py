"""Classic TensorRT and its GPU, for machines that have neither.

`stand_in` acts out a builder and an engine with ONNX Runtime. `bindings` holds every call made to it against
NVIDIA's real Python bindings. Together they prove names, signatures and our own logic, and nothing about what
the real builder or a real engine does.
"""
