"""Telling an attention mask from ordinary values.

Models mask with -inf, -3.4e38, -1e9, -65504 or -1e4, often with scores added and a scale applied, so no list
of constants would do. What the finite ones share is a negative cluster beyond a wide empty gap.
"""

import numpy as np

from calibrant_workers.stats.bins import NEGATIVE, Bins, magnitude_edges

LEAST_MASK = 1000.0
_GAP = 32.0  # How many times larger than every ordinary value a mask is.
_LONE_MASK_BINS = 4
_OVERFLOW_RATIO = 10


def ordinary_bins(bins: Bins) -> int:
    """Return how many of the ascending finite `bins` come before a mask's cluster: all, if there is none."""
    first_negative = int(np.searchsorted(bins, NEGATIVE))
    low, high = magnitude_edges(bins)
    positive_peak = high[first_negative - 1] if first_negative else 0.0
    peak_before = np.maximum(np.concatenate([[0.0], high[first_negative:-1]]), positive_peak)
    beyond_gap = low[first_negative:] >= np.maximum(LEAST_MASK, _GAP * peak_before)
    if not beyond_gap.any():
        return len(bins)
    start = first_negative + int(beyond_gap.argmax())
    # With nothing but zeros beside it, a mask is a constant or two; a spread of values is just large data.
    if not low[:start].any() and len(bins) - start > _LONE_MASK_BINS:
        return len(bins)
    return start


def infinities_are_mask(neginf: int, posinf: int) -> bool:
    """Overflow and division by zero give both signs; a mask gives one."""
    return neginf > _OVERFLOW_RATIO * posinf
