"""The part of `pycuda.driver` that we use, on host memory, with every copy bounds-checked."""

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

    def __init__(self):
        self.live = {}
        context = SimpleNamespace(push=self.init, pop=self.init)
        self.Device = lambda number: SimpleNamespace(retain_primary_context=lambda: context)
        self.Stream = lambda: SimpleNamespace(handle=1, synchronize=self.init)

    def init(self):
        pass

    def mem_alloc(self, size):
        if not 0 < size < 1 << 34:
            raise self.Error("cuMemAlloc failed")
        return _Allocation(self.live, size)

    def memcpy_htod(self, address, array):
        self.live[int(address)][: array.size] = array

    def memcpy_dtoh(self, array, address):
        array.reshape(-1).view(np.uint8)[:] = self.live[int(address)][: array.nbytes]

    def to_device(self, array):
        allocation = self.mem_alloc(array.nbytes)
        self.memcpy_htod(allocation, array.reshape(-1).view(np.uint8))
        return allocation


class _Allocation:
    def __init__(self, live, size):
        block = np.full(size, 0xFF, np.uint8)
        self._live, self._address = live, block.ctypes.data
        live[self._address] = block

    def __int__(self):
        return self._address

    def free(self):
        del self._live[self._address]
