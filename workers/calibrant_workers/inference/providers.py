"""Choosing a collector, and keeping it warm between the tasks of one model."""

import platform
from functools import cache
from pathlib import Path
from typing import Any

import onnxruntime

from calibrant.system.settings import Settings
from calibrant_workers.inference.collector import Collector
from calibrant_workers.inference.device import CUDA_PROVIDER, choose_device
from calibrant_workers.inference.session import CUDA_OPTIONS
from calibrant_workers.resources import return_memory

_LARGE_GPU_BYTES = 30 * 2**30

_warm: dict[tuple[Any, ...], Collector] = {}


def open_collector(model: Path | bytes, tensors: list[str], settings: Settings) -> Collector:
    if choose_device(settings) == "cuda":
        from calibrant_workers.inference.cuda_collector import CudaCollector

        return CudaCollector(model, tensors, settings)
    from calibrant_workers.inference.cpu_collector import CpuCollector

    return CpuCollector(model, tensors, settings)


def warm_collector(model: Path, tensors: list[str], settings: Settings) -> Collector:
    """Return this process's collector, replacing it if it is for another model. `model` must never change."""
    key = (model, tuple(tensors), settings.device, settings.threads)
    if key not in _warm:
        release_collector()
        _warm[key] = open_collector(model, tensors, settings)
    return _warm[key]


def release_collector() -> None:
    """Give back the memory of the warm collector, if there is one."""
    if not _warm:
        return
    _warm.popitem()[1].close()
    return_memory()


def describe_provider(settings: Settings) -> dict[str, Any]:
    """Return everything beside the model and the data that can change an activation's last bits.

    `batch_scale` is how many times the shard reader's default batch the device is given.
    """
    if choose_device(settings) == "cpu":
        provider = {"provider": "CPUExecutionProvider", "device": _processor(), "batch_scale": 1}
    else:
        import pycuda.driver as cuda

        gpu = cuda.Device(0)
        scale = 32 if gpu.total_memory() > _LARGE_GPU_BYTES else 16
        provider = {"provider": CUDA_PROVIDER, "device": gpu.name(), "batch_scale": scale, **CUDA_OPTIONS}
    return provider | {"onnxruntime": onnxruntime.__version__}


@cache
def _processor() -> str:
    """Name the vector instructions, since they are what ONNX Runtime picks its kernels by."""
    try:
        flags = set(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        flags = set()
    return " ".join([platform.machine(), *sorted(flags & {"avx", "avx2", "avx512f", "sve", "sve2"})])
