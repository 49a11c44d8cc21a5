"""What the machine that downloads an engine can load, found without CUDA or TensorRT being imported."""

import platform
import re
from contextlib import suppress
from importlib import metadata
from typing import Any

from calibrant.errors import CalibrantError, SpecError
from calibrant.hardware.gpu_names import card_of
from calibrant.hardware.machine import find_gpus
from calibrant.hardware.targets import Runtime, usual_architecture

_DISTRIBUTION = re.compile(r"tensorrt(-rtx)?(-cu\d+)?(-bindings|-libs)?")


def local_gpu() -> str:
    """Return the GPUs that CUDA would offer here: "t4", or "sm75" if they differ or are not known by name."""
    gpus = {(f"sm{each.capability}", card_of(each.name)) for each in find_gpus()}
    kinds = sorted({capability for capability, _ in gpus})
    if len(kinds) != 1:
        has = f"GPUs of several kinds ({', '.join(kinds)})" if kinds else "no NVIDIA GPU that CUDA can use"
        raise SpecError("no_local_gpu", f"this machine has {has}; name one, as in --gpu t4")
    return (len(gpus) == 1 and gpus.pop()[1]) or kinds[0]


def driver_version() -> str | None:
    """CUDA knows only its own."""
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            return str(pynvml.nvmlSystemGetDriverVersion())
        finally:
            pynvml.nvmlShutdown()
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
