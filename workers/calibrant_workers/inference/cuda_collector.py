"""Collection on a GPU. Activations never leave the device.

ONNX Runtime and the binning kernel share one stream, which one thread fills without waiting between batches.
Each thread reads its shard into pinned memory and uploads on a stream of its own while other batches compute.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pycuda.driver as cuda
from numpy.typing import NDArray
from pycuda.tools import PageLockedMemoryPool

from calibrant.system.settings import Settings
from calibrant_workers.arrays import Arrays
from calibrant_workers.inference.collector import BatchTooLargeError, explain_failure
from calibrant_workers.inference.cuda_binning import (
    HISTOGRAM_BYTES,
    DeviceBuffer,
    DeviceHistograms,
    DeviceTensor,
    Kernels,
)
from calibrant_workers.inference.session import open_session
from calibrant_workers.resources import thread_count
from calibrant_workers.stats.histogram import Statistics

_MOST_AT_ONCE = 8
_HISTOGRAM_SHARE = 1 / 16  # Of the device's memory, for all threads together.
_WIDTHS = {"tensor(float)": 4, "tensor(float16)": 2, "tensor(double)": 8}
_NON_BLOCKING = 1

Uploaded = dict[str, tuple[Any, tuple[int, ...], int]]  # Type, shape and device address, by input.


@contextmanager
def primary_context() -> Iterator[Any]:
    """Make the context that ONNX Runtime uses current in this thread, and yield the device."""
    context = _retain_context()
    context.push()
    try:
        yield cuda.Device(0)
    finally:
        context.pop()


@cache
def _retain_context() -> Any:
    cuda.init()
    return cuda.Device(0).retain_primary_context()


class CudaCollector:
    def __init__(self, model: Path | bytes, tensors: list[str], settings: Settings) -> None:
        self.tensors = tensors
        with primary_context() as device:
            self.kernels = Kernels(device)
            self.host_memory = PageLockedMemoryPool()
            self._stream = cuda.Stream(_NON_BLOCKING)
            self._session = open_session(model, settings, expose=tensors, stream=self._stream.handle)
            affordable = int(device.total_memory() * _HISTOGRAM_SHARE) // (len(tensors) * HISTOGRAM_BYTES)
        self.concurrency = max(1, min(_MOST_AT_ONCE, thread_count(settings) + 1, affordable))
        types = {output.name: output.type for output in self._session.get_outputs()}
        self._widths = [_WIDTHS[types[name]] for name in tensors]
        self._run_options = onnxruntime.RunOptions()
        self._run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._launcher = ThreadPoolExecutor(1, thread_name_prefix="launch")
        # Tallies are kept until `close`: pycuda's objects can be destroyed only while the context is current.
        self._idle: deque[_CudaTally] = deque()

    @contextmanager
    def tally(self) -> Iterator["_CudaTally"]:
        with primary_context(), _memory_errors():
            try:
                tally = self._idle.pop()
            except IndexError:
                tally = _CudaTally(self)
            try:
                yield tally
            except BaseException:
                tally.discard()
                raise
            finally:
                self._idle.append(tally)

    def close(self) -> None:
        self._launcher.shutdown()
        with primary_context():
            while self._idle:
                self._idle.pop().free()
            self.host_memory.stop_holding()
            del self._session, self._stream, self.kernels

    def start(self, inputs: Uploaded, histograms: DeviceHistograms, finished: Any) -> Future[None]:
        """Have a forward pass and its counting queued on the GPU, and after them the event `finished`."""
        return self._launcher.submit(self._launch, inputs, histograms, finished)

    def _launch(self, inputs: Uploaded, histograms: DeviceHistograms, finished: Any) -> None:
        with primary_context():
            binding = self._session.io_binding()
            try:
                for name, (dtype, shape, address) in inputs.items():
                    binding.bind_input(name, "cuda", 0, dtype, shape, address)
                for name in self.tensors:
                    binding.bind_output(name, "cuda")
                self._session.run_with_iobinding(binding, self._run_options)
            except Exception as error:
                del binding  # The traceback would keep its device memory.
                raise explain_failure(error) from None
            # The outputs go back to ONNX Runtime with the binding. What reuses them is queued behind this.
            histograms.add(self._locate(binding.get_outputs()), self._stream)
            finished.record(self._stream)

    def _locate(self, outputs: list[Any]) -> list[DeviceTensor]:
        return [
            DeviceTensor(index, output.data_ptr(), math.prod(output.shape()), width)
            for index, (output, width) in enumerate(zip(outputs, self._widths, strict=True))
        ]


class _InputSlot:
    """Device memory for one batch's inputs, which may be overwritten once that batch has finished."""

    def __init__(self) -> None:
        self.buffers: dict[str, DeviceBuffer] = defaultdict(DeviceBuffer)
        self.launch: Future[None] | None = None
        self.finished = cuda.Event(cuda.event_flags.DISABLE_TIMING | cuda.event_flags.BLOCKING_SYNC)

    def wait(self) -> None:
        if self.launch:
            self.launch.result()
            self.finished.synchronize()


class _CudaTally:
    def __init__(self, collector: CudaCollector) -> None:
        self._collector = collector
        self._histograms = DeviceHistograms(collector.kernels, len(collector.tensors), collector.host_memory)
        self._stream = cuda.Stream(_NON_BLOCKING)
        self._slots = deque([_InputSlot(), _InputSlot()])

    def allocate(self, shape: Any, dtype: Any) -> NDArray[Any]:
        if not math.prod(shape) or not len(shape):
            return np.empty(shape, dtype)
        array: NDArray[Any] = self._collector.host_memory.allocate(tuple(map(int, shape)), np.dtype(dtype))
        return array

    def add(self, feeds: Arrays) -> None:
        self._slots.rotate()
        slot = self._slots[0]
        slot.wait()
        inputs: Uploaded = {}
        for name, array in feeds.items():
            address = slot.buffers[name].reserve(array.nbytes)
            if array.size:
                cuda.memcpy_htod_async(address, np.ascontiguousarray(array), self._stream)
            inputs[name] = (array.dtype.type, array.shape, address)
        self._stream.synchronize()
        slot.launch = self._collector.start(inputs, self._histograms, slot.finished)

    def take(self) -> Statistics:
        for slot in self._slots:
            slot.wait()
        return dict(zip(self._collector.tensors, self._histograms.take(self._stream), strict=True))

    def discard(self) -> None:
        """Forget the counts and any failure, and give back the memory of the inputs."""
        wait([slot.launch for slot in self._slots if slot.launch])
        cuda.Context.synchronize()
        self._histograms.clear()
        for slot in self._slots:
            slot.launch = None
            for buffer in slot.buffers.values():
                buffer.free()

    def free(self) -> None:
        self.discard()
        self._histograms.free()
        del self._slots, self._stream


@contextmanager
def _memory_errors() -> Iterator[None]:
    try:
        yield
    except cuda.MemoryError as error:
        raise BatchTooLargeError(str(error)) from error
