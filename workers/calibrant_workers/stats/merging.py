"""Adding statistics up. Counts are integers, so the order and the grouping cannot change the sum."""

import threading
from collections.abc import Iterable, Sequence

import numpy as np

from calibrant_workers.stats.bins import BIN_COUNT, Counts
from calibrant_workers.stats.histogram import Statistics, TensorStats

_PARTS_HELD = 16


def merge_tensor(parts: Sequence[TensorStats]) -> TensorStats:
    return parts[0] if len(parts) == 1 else _merge_through(np.zeros(BIN_COUNT, np.int64), parts)


def _merge_through(dense: Counts, parts: Sequence[TensorStats]) -> TensorStats:
    """`dense` is zero before and after."""
    np.add.at(dense, np.concatenate([p.bins for p in parts]), np.concatenate([p.counts for p in parts]))
    bins = np.flatnonzero(dense != 0)
    counts, dense[bins] = dense[bins], 0
    return TensorStats(
        bins=bins.astype(np.int32),
        counts=counts,
        min=min((part.min for part in parts if part.min is not None), default=None),
        max=max((part.max for part in parts if part.max is not None), default=None),
        nan=sum(part.nan for part in parts),
        posinf=sum(part.posinf for part in parts),
        neginf=sum(part.neginf for part in parts),
    )


class RunningSum:
    """The sum of any number of statistics of the same tensors, in bounded memory. Threads may add at once."""

    def __init__(self, bins_held: int = 1 << 22) -> None:
        """Parts wait until they hold `bins_held` bins, 12 bytes each: many are added faster at once."""
        self._bins_held = bins_held
        self._parts: list[Statistics] = []
        self._bins = 0
        self._lock = threading.Lock()

    def add(self, part: Statistics) -> None:
        with self._lock:
            self._parts.append(part)
            self._bins += sum(len(stats.bins) for stats in part.values())
            if len(self._parts) < (2 if self._bins > self._bins_held else _PARTS_HELD):
                return
            held, self._parts, self._bins = self._parts, [], 0
        self.add(_sum_of(held))

    def total(self) -> Statistics:
        return _sum_of(self._parts) if self._parts else {}


def merge_statistics(parts: Iterable[Statistics]) -> Statistics:
    running = RunningSum()
    for part in parts:
        running.add(part)
    return running.total()


def _sum_of(parts: list[Statistics]) -> Statistics:
    if any(part.keys() != parts[0].keys() for part in parts):
        raise ValueError("statistics of different tensors cannot be merged")
    if len(parts) == 1:
        return parts[0]
    dense = np.zeros(BIN_COUNT, np.int64)
    return {name: _merge_through(dense, [part[name] for part in parts]) for name in parts[0]}
