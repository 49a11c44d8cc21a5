"""Find this machine's GPU and TensorRT versions. Run as a module, it prints them as JSON."""

import ctypes
import importlib
import importlib.metadata
import importlib.util
import json
import platform
import subprocess
import sys

from calibrant.errors import CalibrantError
from calibrant.hardware.machine import Gpu, Machine

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # Members of CUdevice_attribute.


def probe_machine() -> Machine:
    """Safe before a fork: CUDA is started, if there is any, only in a short-lived subprocess."""
    if _cuda_driver() is None:
        return _inspect()
    try:
        probe = subprocess.run([sys.executable, "-m", __name__], capture_output=True, text=True, timeout=120)
    except subprocess.TimeoutExpired:
        raise CalibrantError("unusable_worker", "the GPU driver did not answer in two minutes") from None
    if probe.returncode:
        raise CalibrantError("unusable_worker", f"looking for the GPU failed: {probe.stderr.strip()[-1000:]}")
    return Machine.model_validate_json(probe.stdout.splitlines()[-1])


def this_host() -> Machine:
    return Machine(os=platform.system().lower(), architecture=platform.machine().lower(), gpu=find_gpu())


def find_gpu() -> Gpu | None:
    """Ask the driver for its first device, the one that TensorRT takes under any CUDA_VISIBLE_DEVICES."""
    cuda = _cuda_driver()
    device, major, minor, version = (ctypes.c_int() for _ in range(4))
    name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
    if (
        cuda is None
        or cuda.cuInit(0)
        or cuda.cuDeviceGet(ctypes.byref(device), 0)
        or cuda.cuDeviceGetName(name, len(name), device)
        or cuda.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        or cuda.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
        or cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
        or cuda.cuDriverGetVersion(ctypes.byref(version))
    ):
        return None
    return Gpu(
        name=name.value.decode(),
        capability=major.value * 10 + minor.value,
        memory_mib=memory.value >> 20,
        cuda_version=f"{version.value // 1000}.{version.value % 1000 // 10}",
    )


def _like_gpus() -> list[int]:
    """The driver's numbers for the first device and for the others of its kind."""
    cuda, count, device, names = _cuda_driver(), ctypes.c_int(), ctypes.c_int(), []
    if cuda is None or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return []
    for number in range(count.value):
        name = ctypes.create_string_buffer(256)
        if not cuda.cuDeviceGet(ctypes.byref(device), number):
            cuda.cuDeviceGetName(name, len(name), device)
        names.append(name.value)
    return [number for number, each in enumerate(names) if each == names[0]]


def _cuda_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def _inspect() -> Machine:
    machine = this_host()
    found: dict[str, object] = {"tensorrt_rtx": _rtx_version(), "like_gpus": _like_gpus() or None}
    if machine.gpu and importlib.util.find_spec("tensorrt"):
        found["tensorrt_cuda"] = built_for_cuda("tensorrt")
        try:
            found["tensorrt"] = importlib.import_module("tensorrt").__version__
        except (ImportError, OSError, AttributeError) as error:
            found["tensorrt_error"] = f"TensorRT is installed but does not load: {error}"
    return machine.replace(**found)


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


if __name__ == "__main__":
    _machine = _inspect()
    print(json.dumps(_machine.model_dump() | {"queues": _machine.queues, "refusal": _machine.refusal}))
