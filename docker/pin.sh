#!/bin/sh
# Pin each image's Python packages, at the versions that the tests run with wherever the two overlap.
set -eu
cd "$(dirname "$0")/.."

pin() {
    image=$1
    shift
    printf '%s\n' "$@" | uv pip compile - --quiet --no-header --no-annotate --no-emit-package calibrant \
        --python-version 3.12 --python-platform x86_64-manylinux_2_35 \
        --constraint requirements/dev.txt --output-file "requirements/image-$image.txt"
}

pin api '.[api]'
pin cpu '.[cpu]'
pin gpu '.[gpu]' 'tensorrt-cu13>=11.4,<11.5'

# ONNX Runtime's GPU wheels need CUDA 13, which has no V100, so this image builds and does not calibrate.
# TensorRT 10.4 is added by name, since its libraries give no metadata until their gigabyte is downloaded.
pin v100 '.[worker]' onnxruntime pycuda 'nvidia-cuda-runtime-cu12==12.6.*' 'tensorrt-cu12-bindings==10.4.0'
printf '%s==10.4.0\n' tensorrt-cu12 tensorrt-cu12-libs >>requirements/image-v100.txt
