"""The compiled binning loop. It releases the GIL, so threads count side by side."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

from calibrant_workers.stats.bins import BIN_COUNT, NAN_BIN, SHIFT
from calibrant_workers.stats.histogram import TensorStats
from calibrant_workers.stats.merging import merge_tensor

Function = TypeVar("Function", bound=Callable[..., Any])

_BLOCK = 1024
_ROW = 256
_ZERO_COUNTERS = 16  # Half of a ReLU's output is zero, and additions to one counter wait for each other.
_MOST_VALUES = 1 << 31  # The counters have 32 bits.
_MAGNITUDE = 0x7FFFFFFF
_INFINITY = 0x7F800000

_per_thread = threading.local()


def count_values(values: NDArray[Any]) -> TensorStats:
    with np.errstate(over="ignore", invalid="ignore"):
        bits = np.require(values, np.float32, ["C", "A"]).reshape(-1).view(np.int32)
    bits.flags.writeable = False  # Numba would compile writable and read-only arrays apart.
    starts = range(0, max(bits.size, 1), _MOST_VALUES)
    return merge_tensor([_count_bits(bits[start : start + _MOST_VALUES]) for start in starts])


def _count_bits(bits: NDArray[np.int32]) -> TensorStats:
    if not hasattr(_per_thread, "buffers"):
        _per_thread.buffers = (
            np.zeros(BIN_COUNT + _ZERO_COUNTERS, np.uint32),
            np.empty(_BLOCK, np.uint32),
            np.empty(BIN_COUNT, np.int32),
            np.empty(BIN_COUNT, np.int64),
            np.empty(2, np.int32),
        )
    table, block, bins, counts, extremes = _per_thread.buffers
    occupied = _count(bits, table, block, bins, counts, extremes)
    low, high = extremes.view(np.float32).tolist()
    return TensorStats.from_bins(bins[:occupied].copy(), counts[:occupied].copy(), low, high)


def _compiled(function: Function) -> Function:
    """Numba caches beside this file or else in the user's cache folder; with neither, compile each time."""
    try:
        return cast(Function, numba.njit(function, nogil=True, cache=True))
    except RuntimeError:
        return cast(Function, numba.njit(function, nogil=True))


@_compiled
def _count(bits: Any, table: Any, block: Any, bins: Any, counts: Any, extremes: Any) -> int:
    """Write the occupied bins, their counts and the finite extremes. `table` is zero before and after."""
    low, high = np.int32(_INFINITY), np.int32(-_INFINITY)
    for start in range(0, bits.size, _BLOCK):
        part = bits[start : start + _BLOCK]
        for index in range(part.size):  # Apart from the additions, so that it is vectorised.
            word = part[index]
            magnitude = np.int32(word & _MAGNITUDE)
            rank = np.int32(-magnitude) if word < 0 else magnitude  # Integers ordered as the floats are.
            low = min(low, rank if magnitude < _INFINITY else np.int32(_INFINITY))
            high = max(high, rank if magnitude < _INFINITY else np.int32(-_INFINITY))
            slot = np.uint32(NAN_BIN) if magnitude > _INFINITY else np.uint32(np.uint32(word) >> SHIFT)
            block[index] = np.uint32(BIN_COUNT + (index & (_ZERO_COUNTERS - 1))) if word == 0 else slot
        for index in range(part.size):
            table[block[index]] += 1
    extremes[0] = low if low >= 0 else -low - _MAGNITUDE - 1
    extremes[1] = high if high >= 0 else -high - _MAGNITUDE - 1
    for index in range(BIN_COUNT, BIN_COUNT + _ZERO_COUNTERS):
        table[0] += table[index]
        table[index] = 0

    occupied = 0
    for start in range(0, BIN_COUNT, _ROW):
        row = table[start : start + _ROW]
        any_set = np.uint32(0)
        for index in range(row.size):
            any_set = np.uint32(any_set | row[index])
        if any_set:
            for index in range(row.size):
                bins[occupied], counts[occupied] = start + index, row[index]
                occupied += row[index] != 0
                row[index] = 0
    return occupied
