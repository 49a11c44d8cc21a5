"""A GPU, and an engine's inputs and outputs on it, through pycuda."""

import functools
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from calibrant.errors import CalibrantError
from calibrant.hardware import deployer
from calibrant.hardware.gpu_names import card_of


class Device:
    """Entering it makes its primary context this thread's, which TensorRT, torch and CuPy all work in."""

    def __init__(self, number: int = 0) -> None:
        self.number, self.cuda = number, _driver()
        try:
            self.cuda.init()
            device, self._context = self.cuda.Device(number), _primary_context(self.cuda, number)
        except self.cuda.Error as error:
            raise CalibrantError("no_gpu", f"CUDA has no usable GPU number {number} here: {error}") from None
        major, minor = device.compute_capability()
        self.name: str = device.name()
        self.capability: int = 10 * major + minor

    def __str__(self) -> str:
        return f"{self.name} (sm{self.capability})"

    @property
    def target(self) -> str:
        """As a request for an engine names it."""
        return card_of(self.name) or f"sm{self.capability}"

    def __enter__(self) -> Self:
        self._context.push()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._context.pop()
        if isinstance(error, self.cuda.Error):
            raise CalibrantError("engine_failed", f"CUDA failed while running the engine: {error}") from None


class DeviceMemory:
    """One buffer for each tensor name, grown on demand, and the stream to run on."""

    def __init__(self, device: Device) -> None:
        self.device, self._cuda = device, device.cuda
        # A blocking stream, so that the plain copies below are ordered with the work on it.
        self._stream = self._cuda.Stream()
        self.stream = int(self._stream.handle)
        self._buffers: dict[str, tuple[Any, int]] = {}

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

    def copy(self, destination: int, source: int, size: int) -> None:
        if size:
            self._cuda.memcpy_dtod_async(destination, source, size, self._stream)
            self.synchronize()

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
        """While its device is entered, since pycuda otherwise frees only in the thread that began."""
        while self._buffers:
            self._buffers.popitem()[1][0].free()
        self._stream = None


@contextmanager
def device_memory(device: Device | None = None) -> Iterator[DeviceMemory]:
    with device or Device() as entered:
        memory = DeviceMemory(entered)
        try:
            yield memory
        finally:
            memory.free()


def _driver() -> Any:
    try:
        import pycuda.driver as cuda
    except ImportError as error:
        raise deployer.lacking(error) from None
    return cuda


@functools.cache
def _primary_context(cuda: Any, number: int) -> Any:
    return cuda.Device(number).retain_primary_context()
