"""Collection on the CPU.

Each batch runs on one thread, and the threads take different batches. Splitting a batch instead would change
the order of its sums, and so its last bits, with the number of threads.
"""

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calibrant.system.settings import Settings
from calibrant_workers.arrays import Arrays
from calibrant_workers.inference.collector import explain_failure
from calibrant_workers.inference.cpu_binning import count_values
from calibrant_workers.inference.session import open_session
from calibrant_workers.resources import memory_limit, thread_count
from calibrant_workers.stats.histogram import Statistics, TensorStats
from calibrant_workers.stats.merging import RunningSum

_AT_ONCE = 8  # However few the cores: small shards mostly wait for the store.
_BINS_HELD = 1 << 20  # By each thread.
_MEMORY_SHARE = 1 / 4  # For the observed tensors of all running batches together.


class CpuCollector:
    def __init__(self, model: Path | bytes, tensors: list[str], settings: Settings) -> None:
        self.tensors = tensors
        self._threads = thread_count(settings)
        self.concurrency = _AT_ONCE
        self._pool = ThreadPoolExecutor(self._threads, thread_name_prefix="batch")
        self._pool.submit(count_values, np.zeros(1, np.float32))  # Numba loads while the session does.
        self._session = open_session(model, settings, threads=1, expose=tensors)
        self._room = _Room(memory_limit(settings) * _MEMORY_SHARE)
        self._tallies: set[_CpuTally] = set()

    @contextmanager
    def tally(self) -> Iterator["_CpuTally"]:
        tally = _CpuTally(self)
        self._tallies.add(tally)
        try:
            yield tally
        finally:
            self._tallies.remove(tally)
            tally.abandon()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    @property
    def batches_ahead(self) -> int:
        """One tally alone has to feed every thread; many share them."""
        return self._threads // len(self._tallies) + 2

    def start(self, feeds: Arrays) -> Future[Statistics]:
        return self._pool.submit(self._measure, feeds)

    def _measure(self, feeds: Arrays) -> Statistics:
        with self._room:
            try:
                outputs = self._session.run(self.tensors, feeds)
            except Exception as error:
                raise explain_failure(error) from error
            self._room.note(sum(values.nbytes for values in outputs))
            return {name: count_values(outputs.pop(0)) for name in self.tensors}


class _Room:
    """Lets in as many batches at once as fit in a number of bytes, going by the largest so far."""

    def __init__(self, size: float) -> None:
        self._size = size
        self._largest = 0
        self._inside = 0
        self._changed = threading.Condition()

    def note(self, batch_bytes: int) -> None:
        with self._changed:
            self._largest = max(self._largest, batch_bytes, 1)
            self._changed.notify_all()

    def __enter__(self) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: not self._inside or 0 < self._largest * (self._inside + 1) <= self._size
            )
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._inside -= 1
            self._changed.notify()


class _CpuTally:
    def __init__(self, collector: CpuCollector) -> None:
        self._collector = collector
        self._running: deque[Future[Statistics]] = deque()
        self._sum = RunningSum(_BINS_HELD)

    def allocate(self, shape: Any, dtype: Any) -> NDArray[Any]:
        return np.empty(shape, dtype)

    def add(self, feeds: Arrays) -> None:
        self._running.append(self._collector.start(feeds))
        while len(self._running) >= self._collector.batches_ahead:
            self._sum.add(self._running.popleft().result())

    def take(self) -> Statistics:
        while self._running:
            self._sum.add(self._running.popleft().result())
        total, self._sum = self._sum.total(), RunningSum(_BINS_HELD)
        return total or dict.fromkeys(self._collector.tensors, TensorStats())

    def abandon(self) -> None:
        for future in self._running:
            future.cancel()
