"""A session's results as CuPy arrays, which never leave the GPU."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import onnx
from onnxruntime import InferenceSession

from calibrant.system.settings import Settings
from calibrant_workers.arrays import Arrays
from calibrant_workers.inference.device import choose_device

_MEMORY_SHARE = 0.5  # Of what is free. The rest is for the model's run.


@cache
def cupy_obstacle() -> str | None:
    os.environ.setdefault("CUPY_ACCELERATORS", "")  # CUB's kernels take longer to compile than they save.
    os.environ.setdefault("CUPY_NVRTC_USE_PCH", "1")
    try:
        import cupy

        square = cupy.asarray(np.ones((1, 2, 2), np.float32))
        (square @ square + square).get()  # CUDA's libraries load only now.
    except Exception as error:  # Its errors share no base class.
        return f"CuPy does not work ({str(error).strip()[:200]}); install calibrant[gpu]"
    return None


@contextmanager
def array_library(settings: Settings) -> Iterator[ModuleType]:
    """CuPy on a GPU, where it raises MemoryError past its share, and otherwise NumPy."""
    if choose_device(settings) == "cpu" or cupy_obstacle():
        yield np
        return
    import cupy

    pool = cupy.get_default_memory_pool()
    pool.set_limit(int(cupy.cuda.Device().mem_info[0] * _MEMORY_SHARE))
    try:
        yield cupy
    finally:
        pool.free_all_blocks()


def run_on_device(session: InferenceSession, names: list[str], batches: Iterable[Arrays]) -> Iterator[Arrays]:
    import cupy

    def borrowed(value: Any) -> Any:
        shape, dtype = value.shape(), onnx.helper.tensor_dtype_to_np_dtype(value.element_type())
        if not (size := math.prod(shape) * dtype.itemsize):
            return cupy.empty(shape, dtype)
        memory = cupy.cuda.UnownedMemory(value.data_ptr(), size, value, 0)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))

    for feeds in batches:
        binding = session.io_binding()
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        for name in names:
            binding.bind_output(name, "cuda")
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        yield dict(zip(names, map(borrowed, binding.get_outputs()), strict=True))
        cupy.cuda.Device().synchronize()  # The next run reuses that memory, on another stream.
