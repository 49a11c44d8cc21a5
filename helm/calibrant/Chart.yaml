apiVersion: v2
name: calibrant
description: INT8 calibration and TensorRT engine builds for a fleet of GPUs
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
keywords: [tensorrt, onnx, quantization, gpu]
