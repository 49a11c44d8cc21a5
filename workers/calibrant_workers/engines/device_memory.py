"""An engine's inputs and outputs on the GPU, through pycuda."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from calibrant.errors import CalibrantError


class DeviceMemory:
    """One buffer for each tensor name, grown on demand, and the stream to run on."""

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        # A blocking stream, so that the plain copies below are ordered with the work on it.
        self._stream = cuda.Stream()
        self._buffers: dict[str, tuple[Any, int]] = {}

    @property
    def stream(self) -> int:
        return int(self._stream.handle)

    def reserve(self, name: str, size: int) -> int:
        """Return the address of at least `size` bytes. TensorRT wants one even for an empty tensor."""
        size = max(size, 1)
        if name in self._buffers and self._buffers[name][1] < size:
            self._buffers.pop(name)[0].free()
        if name not in self._buffers:
            self._buffers[name] = self._cuda.mem_alloc(size), size
        return int(self._buffers[name][0])

    def upload(self, name: str, array: NDArray[Any]) -> int:
        address = self.reserve(name, array.nbytes)
        if array.size:
            self._cuda.memcpy_htod(address, np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        return address

    def download(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        array = np.empty(shape, dtype)
        if array.size:
            self._cuda.memcpy_dtoh(array.reshape(-1).view(np.uint8), self._buffers[name][0])
        return array

    def synchronize(self) -> None:
        self._stream.synchronize()

    def time(self, launch: Callable[[], None], runs: int) -> float:
        """Return the median time on the GPU, in milliseconds, of what `launch` puts on the stream."""
        start, end = self._cuda.Event(), self._cuda.Event()
        times = []
        for _ in range(runs):
            start.record(self._stream)
            launch()
            end.record(self._stream)
            end.synchronize()
            times.append(float(end.time_since(start)))
        return statistics.median(times)

    def free(self) -> None:
        while self._buffers:
            self._buffers.popitem()[1][0].free()


@contextmanager
def device_memory() -> Iterator[DeviceMemory]:
    """Work in the first GPU's primary context, which is the one that TensorRT uses."""
    import pycuda.driver as cuda

    try:
        cuda.init()
        context = cuda.Device(0).retain_primary_context()
        context.push()
        try:
            memory = DeviceMemory(cuda)
            try:
                yield memory
            finally:
                memory.free()
        finally:
            context.pop()
    except cuda.Error as error:
        raise CalibrantError("engine_failed", f"CUDA failed while running the engine: {error}") from None
