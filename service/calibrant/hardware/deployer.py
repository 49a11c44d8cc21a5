"""What the machine that downloads an engine can load, found without CUDA or TensorRT being imported."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from typing import Any

from calibrant.errors import CalibrantError, SpecError
from calibrant.hardware.gpu_names import card_of
from calibrant.hardware.targets import Runtime, usual_architecture

_DISTRIBUTION = re.compile(r"tensorrt(-rtx)?(-cu\d+)?(-bindings|-libs)?")


@contextmanager
def _nvml() -> Iterator[Any]:
    """Without a driver, this raises NVMLError."""
    import pynvml

    pynvml.nvmlInit()
    try:
        yield pynvml
    finally:
        pynvml.nvmlShutdown()


def local_gpu() -> str:
    """Return the GPUs that CUDA would offer here: "t4", or "sm75" if they differ or are not known by name."""
    from pynvml import NVMLError

    found = {}
    with suppress(NVMLError), _nvml() as nvml:
        devices = [nvml.nvmlDeviceGetHandleByIndex(i) for i in range(nvml.nvmlDeviceGetCount())]
        found = {
            (str(index), nvml.nvmlDeviceGetUUID(device)): (
                "sm{}{}".format(*nvml.nvmlDeviceGetCudaComputeCapability(device)),
                card_of(nvml.nvmlDeviceGetName(device)),
            )
            for index, device in enumerate(devices)
        }
    visible = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    chosen = [
        gpu
        for (index, uuid), gpu in found.items()
        if index in visible or any(uuid.startswith(name) for name in visible)
    ]
    gpus: set[tuple[str, str | None]] = {*(chosen or found.values())}
    kinds = sorted({capability for capability, _ in gpus})
    if len(kinds) != 1:
        has = f"GPUs of several kinds ({', '.join(kinds)})" if kinds else "no NVIDIA GPU"
        raise SpecError("no_local_gpu", f"this machine has {has}; name one, as in --gpu t4")
    return (len(gpus) == 1 and gpus.pop()[1]) or kinds[0]


def driver_version() -> str | None:
    from pynvml import NVMLError

    with suppress(NVMLError), _nvml() as nvml:
        return str(nvml.nvmlSystemGetDriverVersion())
    return None


def lacking(error: ImportError) -> CalibrantError:
    """Why no engine can run here. Without a driver, no package would help."""
    if driver_version() is None:
        return CalibrantError("no_gpu", "this machine has no NVIDIA GPU, or no driver, to run an engine on")
    advice = "pip install 'calibrant[runtime]'"
    return CalibrantError("missing_dependency", f"engines cannot be run here ({error}); install: {advice}")


def installed_runtimes() -> dict[Runtime, str]:
    runtimes: dict[Runtime, str] = {}
    for distribution in metadata.distributions():
        if match := _DISTRIBUTION.fullmatch((distribution.name or "").lower().replace("_", "-")):
            runtimes["tensorrt-rtx" if match[1] else "tensorrt"] = distribution.version
    return runtimes


def complete(wanted: dict[str, Any]) -> dict[str, Any]:
    """Fill in what a request for an engine leaves open with what this machine has."""
    installed = installed_runtimes()
    runtime = wanted.get("runtime") or (next(iter(installed)) if len(installed) == 1 else None)
    return {
        "runtime": runtime,
        "version": installed.get(runtime) if runtime else None,
        "os": platform.system().lower(),
        "architecture": usual_architecture(platform.machine()),
    } | wanted
