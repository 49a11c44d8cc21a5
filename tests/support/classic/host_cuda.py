"""The parts of `pycuda.driver` and of CuPy that we use, on host memory, with every copy bounds-checked."""

import math
import threading
import time
from types import SimpleNamespace

import numpy as np


class HostCuda:
    class Error(Exception):
        pass

    class Event:
        def record(self, stream):
            self.time = time.perf_counter()

        def synchronize(self):
            pass

        def time_since(self, start):
            return (self.time - start.time) * 1000

    def __init__(self, name="Tesla T4", capability=75):
        self.live, self._stacks = {}, {}
        self._device = SimpleNamespace(
            name=lambda: name,
            compute_capability=lambda: divmod(capability, 10),
            retain_primary_context=lambda: SimpleNamespace(push=self._push, pop=lambda: self._stack.pop()),
        )
        self.Context = SimpleNamespace(synchronize=self._require_context)
        self.Stream = lambda: SimpleNamespace(handle=1, synchronize=self._require_context)

    def init(self):
        pass

    def Device(self, number):  # noqa: N802
        if number:
            raise self.Error("cuDeviceGet failed: invalid device ordinal")
        return self._device

    def mem_alloc(self, size):
        self._require_context()
        if not 0 < size < 1 << 34:
            raise self.Error("cuMemAlloc failed")
        return _Allocation(self.live, size)

    def memcpy_htod(self, address, array):
        self.bytes_at(address, array.nbytes)[:] = array.reshape(-1).view(np.uint8)

    def memcpy_dtoh(self, array, address):
        array.reshape(-1).view(np.uint8)[:] = self.bytes_at(address, array.nbytes)

    def memcpy_dtod_async(self, destination, source, size, stream):
        self.bytes_at(destination, size)[:] = self.bytes_at(source, size)

    def bytes_at(self, address, size):
        for start, block in list(self.live.items()):
            if start <= int(address) and int(address) + size <= start + block.size:
                return block[int(address) - start :][:size]
        raise self.Error("an illegal memory access was encountered")

    @property
    def _stack(self):
        return self._stacks.setdefault(threading.get_ident(), [])

    def _push(self):
        self._stack.append(None)

    def _require_context(self):
        if not self._stack:
            raise self.Error("invalid device context")


class _Allocation:
    def __init__(self, live, size):
        room = np.full(size + 256, 0xFF, np.uint8)
        self.block = room[-room.ctypes.data % 256 :][:size]
        self._live, self._address = live, self.block.ctypes.data
        live[self._address] = self.block

    def __int__(self):
        return self._address

    def free(self):
        del self._live[self._address]


def host_cupy(cuda):
    """Its arrays are NumPy's, in the memory of `cuda`."""

    class Array(np.ndarray):
        device = SimpleNamespace(id=0)
        data = property(lambda self: SimpleNamespace(ptr=self.ctypes.data if self.size else 0))

        def astype(self, dtype, order, copy):
            return self if (self.dtype, self.flags.c_contiguous) == (dtype, True) else asarray(self, dtype)

        def get(self):
            return np.array(self)

    def empty(shape, dtype):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        return _Allocation(cuda.live, size).block.view(dtype).reshape(shape).view(Array)

    def asarray(array, dtype=None):
        (made := empty(array.shape, dtype or array.dtype))[...] = array
        return made

    streams = SimpleNamespace(get_current_stream=cuda.Stream)
    return SimpleNamespace(ndarray=Array, empty=empty, asarray=asarray, cuda=streams)
