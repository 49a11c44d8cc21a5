"""The bins, which are fixed by a value's float32 bit pattern: its sign, exponent and 8 mantissa bits.

A bin is under 0.4% wide. Its edges do not depend on the data, so histograms add up exactly.
"""

import numpy as np
from numpy.typing import NDArray

Bins = NDArray[np.int32]
Counts = NDArray[np.int64]
Floats = NDArray[np.float64]

SHIFT = 15
BIN_COUNT = 1 << (32 - SHIFT)
NEGATIVE = BIN_COUNT // 2  # The sign bit of a bin.
POSINF_BIN = 0x7F800000 >> SHIFT
NEGINF_BIN = POSINF_BIN | NEGATIVE
NAN_BIN = 0x7FFFFFFF >> SHIFT  # Every NaN goes here: by its own bits, one could share a bin with an infinity.


def bin_of(values: NDArray[np.float32]) -> Bins:
    return np.where(np.isnan(values), NAN_BIN, values.view(np.uint32) >> SHIFT).astype(np.int32)


def magnitude_edges(bins: Bins) -> tuple[Floats, Floats]:
    """Return the least and the greatest |x| that each finite bin can hold."""
    first = (bins & (NEGATIVE - 1)) << SHIFT
    last = first | ((1 << SHIFT) - 1)
    return first.view(np.float32).astype(np.float64), last.view(np.float32).astype(np.float64)


def floats_of_ranks(ranks: NDArray[np.uint32]) -> list[float]:
    """Collectors compare floats as integers, with the sign bit flipped, or all bits if it was set."""
    floats: list[float] = np.where(ranks >> 31, ranks & 0x7FFFFFFF, ~ranks).view(np.float32).tolist()
    return floats
