"""Collection on the CPU.

Each batch runs on one thread, and the threads take different batches. Splitting a batch instead would change
the order of its sums, and so its last bits, with the number of threads.
"""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calibrant.settings import Settings
from calibrant_workers.inference.collector import Feeds, explain_failure
from calibrant_workers.inference.cpu_binning import count_values
from calibrant_workers.inference.device import thread_count
from calibrant_workers.inference.session import open_session
from calibrant_workers.stats.histogram import Statistics, TensorStats
from calibrant_workers.stats.merging import RunningSum


class CpuCollector:
    def __init__(self, model: Path | bytes, tensors: list[str], settings: Settings) -> None:
        self.tensors = tensors
        self.lanes = thread_count(settings)
        self._pool = ThreadPoolExecutor(self.lanes, thread_name_prefix="batch")
        self._pool.submit(count_values, np.zeros(1, np.float32))  # Numba loads while the session does.
        self._session = open_session(model, settings, threads=1, expose=tensors)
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
        return self.lanes // len(self._tallies) + 1

    def start(self, feeds: Feeds) -> Future[Statistics]:
        return self._pool.submit(self._measure, feeds)

    def _measure(self, feeds: Feeds) -> Statistics:
        try:
            outputs = self._session.run(self.tensors, feeds)
        except Exception as error:
            raise explain_failure(error) from error
        return {name: count_values(values) for name, values in zip(self.tensors, outputs, strict=True)}


class _CpuTally:
    def __init__(self, collector: CpuCollector) -> None:
        self._collector = collector
        self._running: deque[Future[Statistics]] = deque()
        self._sum = RunningSum()

    def allocate(self, shape: Any, dtype: Any) -> NDArray[Any]:
        return np.empty(shape, dtype)

    def add(self, feeds: Feeds) -> None:
        self._running.append(self._collector.start(feeds))
        while len(self._running) >= self._collector.batches_ahead:
            self._sum.add(self._running.popleft().result())

    def take(self) -> Statistics:
        while self._running:
            self._sum.add(self._running.popleft().result())
        total, self._sum = self._sum.total(), RunningSum()
        return total or dict.fromkeys(self._collector.tensors, TensorStats())

    def abandon(self) -> None:
        for future in self._running:
            future.cancel()
