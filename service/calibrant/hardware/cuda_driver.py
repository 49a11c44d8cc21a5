"""Asking NVIDIA's driver for the GPUs that CUDA offers, in CUDA's own order.

That starts CUDA, after which a process cannot fork. So this file runs as a script, and imports nothing of
Calibrant.
"""

import ctypes
import json
import sys

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # Members of CUdevice_attribute.


def load_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def _describe(cuda: ctypes.CDLL, number: int) -> dict[str, object] | None:
    device, major, minor, version = (ctypes.c_int() for _ in range(4))
    name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
    if (
        cuda.cuDeviceGet(ctypes.byref(device), number)
        or cuda.cuDeviceGetName(name, len(name), device)
        or cuda.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        or cuda.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
        or cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
        or cuda.cuDriverGetVersion(ctypes.byref(version))
    ):
        return None
    return {
        "name": name.value.decode(),
        "capability": major.value * 10 + minor.value,
        "memory_mib": memory.value >> 20,
        "cuda_version": f"{version.value // 1000}.{version.value % 1000 // 10}",
    }


def _gpus() -> list[dict[str, object]]:
    """Up to the first that does not answer, so that each keeps its number."""
    cuda, count = load_driver(), ctypes.c_int()
    if cuda is None or cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return []
    gpus: list[dict[str, object]] = []
    while len(gpus) < count.value and (gpu := _describe(cuda, len(gpus))):
        gpus.append(gpu)
    return gpus


if __name__ == "__main__":
    print(json.dumps(_gpus()))
