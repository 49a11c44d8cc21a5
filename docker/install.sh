#!/bin/sh
# install.sh IMAGE [FOLDER]: make a virtual environment of that image's pins and the wheel beside this script.
set -eu
bundle=$(dirname "$0")
environment=${2:-/opt/calibrant}

# Or TensorRT 10.4's installer starts a pip of its own, which knows nothing of the pins.
export NVIDIA_TENSORRT_DISABLE_INTERNAL_PIP=true

python3 -m venv "$environment"
"$environment/bin/pip" install --no-cache-dir --no-deps --requirement "$bundle/image-$1.txt" "$bundle"/calibrant-*.whl
"$environment/bin/pip" check
