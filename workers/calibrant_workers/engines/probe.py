"""This machine's GPU and TensorRT versions, found without starting CUDA in this process."""

import importlib.metadata
import importlib.util
import platform
import subprocess
import sys

from calibrant.errors import CalibrantError
from calibrant.hardware.machine import Machine, find_gpus

_IMPORT_TENSORRT = "import tensorrt; print(tensorrt.__version__)"


def probe_machine() -> Machine:
    machine = this_host().replace(tensorrt_rtx=_rtx_version())
    if not (machine.gpu and importlib.util.find_spec("tensorrt")):
        return machine
    try:
        command = [sys.executable, "-P", "-c", _IMPORT_TENSORRT]
        loaded = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120)
    except subprocess.TimeoutExpired:
        raise CalibrantError("unusable_worker", "TensorRT did not load in two minutes") from None
    machine = machine.replace(tensorrt_cuda=built_for_cuda("tensorrt"))
    if loaded.returncode:
        cause = loaded.stderr.strip().rpartition("\n")[2] or f"exit status {loaded.returncode}"
        return machine.replace(tensorrt_error=f"TensorRT is installed but does not load: {cause}")
    return machine.replace(tensorrt=loaded.stdout.split()[-1])


def this_host() -> Machine:
    gpus = find_gpus()
    return Machine(
        os=platform.system().lower(),
        architecture=platform.machine().lower(),
        gpu=gpus[0] if gpus else None,
        like_gpus=[number for number, each in enumerate(gpus) if each.name == gpus[0].name] or None,
    )


def built_for_cuda(package: str) -> str | None:
    """NVIDIA's wheels say it in the name of their libraries."""
    installed = (
        major
        for major in ("13", "12")
        if any(importlib.metadata.distributions(name=f"{package}-cu{major}-libs"))
    )
    return next(installed, None)


def _rtx_version() -> str | None:
    # Read, not imported: the two runtimes cannot share a process.
    for distribution in ("tensorrt-rtx", "tensorrt-rtx-cu13", "tensorrt-rtx-cu12"):
        try:
            return importlib.metadata.version(distribution)
        except importlib.metadata.PackageNotFoundError:
            continue
    return None
