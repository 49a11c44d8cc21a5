"""Histograms that stay on the GPU until asked for. Every call needs the CUDA context to be current."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pycuda.driver as cuda
from numpy.typing import NDArray

from calibrant_workers.inference import kernel_build
from calibrant_workers.stats.bins import BIN_COUNT, floats_of_ranks
from calibrant_workers.stats.histogram import TensorStats

HISTOGRAM_BYTES = 8 * BIN_COUNT
_ROW = 256
_ROWS = BIN_COUNT // _ROW
_SEGMENT = struct.Struct("<QQIHH")
_KIND_BY_WIDTH = {4: 0, 2: 1, 8: 2}


class DeviceTensor(NamedTuple):
    histogram: int  # Which one it is counted in.
    address: int
    values: int
    width: int  # Bytes in one float.


class DeviceBuffer:
    """Device memory that grows to the largest size asked of it."""

    def __init__(self) -> None:
        self._memory: Any = None
        self._size = 0

    def reserve(self, size: int) -> int:
        """Return the address of at least `size` bytes. What they held may be lost."""
        if size > self._size or self._memory is None:
            self.free()
            room = size + size // 4 + 16
            self._memory, self._size = cuda.mem_alloc(room), room
        return int(self._memory)

    def free(self) -> None:
        if self._memory is not None:
            self._memory.free()
        self._memory, self._size = None, 0


class Kernels:
    def __init__(self, device: Any) -> None:
        major, minor = device.compute_capability()
        module = cuda.module_from_buffer(kernel_build.build_kernels(10 * major + minor))
        self.count = module.get_function("count").prepare(f"{_SEGMENT.size * kernel_build.MAX_SEGMENTS}sIfPP")
        self.shared_bytes = kernel_build.shared_bytes(10 * major + minor)
        self.count.set_attribute(cuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, self.shared_bytes)
        self.find_rows = module.get_function("find_rows").prepare("PP")
        self.drain_rows = module.get_function("drain_rows").prepare("PPPP")
        self.blocks = kernel_build.BLOCKS_PER_SM * device.multiprocessor_count


class DeviceHistograms:
    def __init__(self, kernels: Kernels, tensors: int, host_memory: Any) -> None:
        self._kernels = kernels
        self._tensors = tensors
        self._host_memory = host_memory  # A pool of pinned arrays.
        self._memory = cuda.mem_alloc(tensors * (HISTOGRAM_BYTES + 8 + 2 * _ROWS))
        self._histograms = int(self._memory)
        self._extremes = self._histograms + tensors * HISTOGRAM_BYTES
        self._occupied = self._extremes + tensors * 8
        self._drained = DeviceBuffer()
        self.clear()

    def clear(self) -> None:
        cuda.memset_d32(self._histograms, 0, (self._occupied - self._histograms) // 4)
        cuda.Context.synchronize()

    def add(self, tensors: Sequence[DeviceTensor], stream: Any) -> None:
        """Queue the counting on `stream`, and return without waiting for it."""
        filled = [tensor for tensor in tensors if tensor.values]
        for start in range(0, len(filled), kernel_build.MAX_SEGMENTS):
            segments, tiles = [], 0
            for histogram, address, values, width in filled[start : start + kernel_build.MAX_SEGMENTS]:
                tiles += -(-values * width // kernel_build.TILE_BYTES)
                segments.append(_SEGMENT.pack(address, values, tiles, histogram, _KIND_BY_WIDTH[width]))
            grid, block = (min(self._kernels.blocks, tiles), 1), (kernel_build.THREADS, 1, 1)
            arguments = (b"".join(segments), tiles, 1.0, self._histograms, self._extremes)
            self._kernels.count.prepared_async_call(
                grid, block, stream, *arguments, shared_size=self._kernels.shared_bytes
            )

    def take(self, stream: Any) -> list[TensorStats]:
        """Return the counts and start again from zero. Only occupied bins are copied to the host."""
        block = (_ROW, 1, 1)
        self._kernels.find_rows.prepared_async_call(
            (self._tensors * _ROWS, 1), block, stream, self._histograms, self._occupied
        )
        ranks = self._fetch(self._extremes, 2 * self._tensors, np.uint32, stream)
        occupied = self._fetch(self._occupied, self._tensors * _ROWS, np.uint16, stream)
        cuda.memset_d32_async(self._extremes, 0, 2 * self._tensors, stream)
        stream.synchronize()

        ends = occupied.cumsum(dtype=np.int64)
        rows, total = np.flatnonzero(occupied), int(ends[-1])
        if not total:
            return [TensorStats()] * self._tensors
        places = self._host_memory.allocate((len(rows), 2), np.uint32)
        places[:, 0], places[:, 1] = rows, (ends - occupied)[rows]
        places_at = self._drained.reserve(places.nbytes + 12 * total)
        counts_at = places_at + places.nbytes
        bins_at = counts_at + 8 * total
        cuda.memcpy_htod_async(places_at, places, stream)
        self._kernels.drain_rows.prepared_async_call(
            (len(rows), 1), block, stream, self._histograms, places_at, bins_at, counts_at
        )
        bins = self._fetch(bins_at, total, np.int32, stream)
        counts = self._fetch(counts_at, total, np.int64, stream)
        stream.synchronize()

        bounds = ends[_ROWS - 1 : -1 : _ROWS]
        extremes = floats_of_ranks(ranks)
        parts = zip(np.split(bins.copy(), bounds), np.split(counts.copy(), bounds), strict=True)
        return [
            TensorStats.from_bins(*part, -extremes[2 * index], extremes[2 * index + 1])
            for index, part in enumerate(parts)
        ]

    def free(self) -> None:
        self._drained.free()
        self._memory.free()

    def _fetch(self, address: int, length: int, dtype: Any, stream: Any) -> NDArray[Any]:
        array: NDArray[Any] = self._host_memory.allocate((length,), dtype)
        cuda.memcpy_dtoh_async(array, address, stream)
        return array
