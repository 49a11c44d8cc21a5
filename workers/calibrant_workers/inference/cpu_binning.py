"""The compiled binning loop. It releases the GIL, so threads count side by side."""

import threading
from typing import Any

import numpy as np
from numba import int32, uint32
from numpy.typing import NDArray

from calibrant_workers.compiling import compiled
from calibrant_workers.stats.bins import BIN_COUNT, NAN_BIN, SHIFT, floats_of_ranks
from calibrant_workers.stats.histogram import TensorStats
from calibrant_workers.stats.merging import merge_tensor

_BLOCK = 1024
_ROW = 256
_ZERO_COUNTERS = 16  # Half of a ReLU's output is zero, and additions to one counter wait for each other.
_MOST_VALUES = 1 << 31  # The counters have 32 bits.
_SIGN = 0x80000000
_INFINITY = 0x7F800000

_per_thread = threading.local()


def count_values(values: NDArray[Any]) -> TensorStats:
    with np.errstate(over="ignore", invalid="ignore"):
        bits = np.require(values, np.float32, ["C", "A"]).reshape(-1).view(np.uint32)
    bits.flags.writeable = False  # Numba would compile writable and read-only arrays apart.
    starts = range(0, max(bits.size, 1), _MOST_VALUES)
    return merge_tensor([_count_bits(bits[start : start + _MOST_VALUES]) for start in starts])


def _count_bits(bits: NDArray[np.uint32]) -> TensorStats:
    if not hasattr(_per_thread, "buffers"):
        _per_thread.buffers = (
            np.zeros(BIN_COUNT + _ZERO_COUNTERS, np.uint32),
            np.empty(_BLOCK, np.uint32),
            np.empty(BIN_COUNT, np.int32),
            np.empty(BIN_COUNT, np.int64),
            np.empty(2, np.uint32),
        )
    table, block, bins, counts, ranks = _per_thread.buffers
    occupied = _count(bits, table, block, bins, counts, ranks)
    low, high = floats_of_ranks(ranks)
    return TensorStats.from_bins(bins[:occupied].copy(), counts[:occupied].copy(), low, high)


@compiled
def _count(bits: Any, table: Any, block: Any, bins: Any, counts: Any, ranks: Any) -> int:
    """Write the occupied bins, their counts and the finite extremes' ranks. `table` is left at zero."""
    low, high = uint32(0xFFFFFFFF), uint32(0)
    for start in range(0, bits.size, _BLOCK):
        part = bits[start : start + _BLOCK]
        for index in range(part.size):  # Without branches or 64-bit values, so that it is vectorised.
            word = part[index]
            magnitude = uint32(word & uint32(_SIGN - 1))
            rank = uint32(word ^ uint32(uint32(int32(word) >> 31) | uint32(_SIGN)))
            non_finite = uint32(int32(uint32(_INFINITY - 1) - magnitude) >> 31)  # All ones, or none.
            low, high = min(low, uint32(rank | non_finite)), max(high, uint32(rank & ~non_finite))
            slot = uint32(NAN_BIN) if magnitude > uint32(_INFINITY) else uint32(word >> SHIFT)
            zero_slot = uint32(BIN_COUNT + (index & (_ZERO_COUNTERS - 1)))
            block[index] = uint32(slot | uint32(uint32(word == 0) * zero_slot))
        for index in range(part.size):
            table[block[index]] += uint32(1)
    ranks[0], ranks[1] = low, high
    for index in range(BIN_COUNT, BIN_COUNT + _ZERO_COUNTERS):
        table[0] += table[index]
        table[index] = 0

    occupied = 0
    for start in range(0, BIN_COUNT, _ROW):
        row = table[start : start + _ROW]
        any_set = uint32(0)
        for index in range(row.size):
            any_set = uint32(any_set | row[index])
        if any_set:
            for index in range(row.size):
                bins[occupied], counts[occupied] = start + index, row[index]
                occupied += row[index] != 0
                row[index] = 0
    return occupied
