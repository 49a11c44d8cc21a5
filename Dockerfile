# docker build --target api|cpu|gpu|v100 --tag calibrant-TARGET:0.1.0 .
# Each image is Ubuntu 24.04 with its Python 3.12 and one virtual environment, built in a stage of its own.

FROM ubuntu:24.04 AS wheel
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates python3-venv
COPY pyproject.toml README.md /source/
COPY service /source/service
COPY api /source/api
COPY workers /source/workers
RUN python3 -m venv /tools && /tools/bin/pip wheel --no-deps --wheel-dir /bundle /source
COPY docker/install.sh requirements/image-*.txt /bundle/

FROM wheel AS api-packages
RUN sh /bundle/install.sh api

FROM wheel AS cpu-packages
RUN sh /bundle/install.sh cpu

# pycuda is compiled against the CUDA that it will run with.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS gpu-packages
RUN apt-get update && apt-get install --yes --no-install-recommends python3-dev python3-venv
COPY --from=wheel /bundle /bundle
RUN sh /bundle/install.sh gpu

FROM nvidia/cuda:12.6.3-devel-ubuntu24.04 AS v100-packages
RUN apt-get update && apt-get install --yes --no-install-recommends python3-dev python3-venv
COPY --from=wheel /bundle /bundle
RUN sh /bundle/install.sh v100

# The API, the console and the reconciler.
FROM ubuntu:24.04 AS api
RUN --mount=source=docker/prepare.sh,target=/prepare.sh sh /prepare.sh
COPY --from=api-packages /opt/calibrant /opt/calibrant
USER 10001:10001
WORKDIR /scratch
EXPOSE 8000
CMD ["calibrant", "serve", "--host", "0.0.0.0", "--port", "8000", "--workers", "0"]

# Plans, calibrates on the CPU, and builds with TensorRT-RTX.
FROM ubuntu:24.04 AS cpu
RUN --mount=source=docker/prepare.sh,target=/prepare.sh sh /prepare.sh
COPY --from=cpu-packages /opt/calibrant /opt/calibrant
USER 10001:10001
WORKDIR /scratch
CMD ["calibrant", "worker"]

# Calibrates on the GPU and builds with TensorRT 11, from Turing on. pycuda links cuRAND.
FROM nvidia/cuda:13.0.1-base-ubuntu24.04 AS gpu
RUN --mount=source=docker/prepare.sh,target=/prepare.sh sh /prepare.sh libcurand-13-0
COPY --from=gpu-packages /opt/calibrant /opt/calibrant
USER 10001:10001
WORKDIR /scratch
CMD ["calibrant", "worker", "--device", "cuda"]

# Builds with TensorRT 10.4, the last version for the V100.
FROM nvidia/cuda:12.6.3-base-ubuntu24.04 AS v100
RUN --mount=source=docker/prepare.sh,target=/prepare.sh sh /prepare.sh libcurand-12-6
COPY --from=v100-packages /opt/calibrant /opt/calibrant
USER 10001:10001
WORKDIR /scratch
CMD ["calibrant", "worker", "--queues", "build", "--device", "cpu"]
