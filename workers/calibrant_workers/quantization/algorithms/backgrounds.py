"""Putting the value that fills a channel on a level of the grid.

Padding, paper and silence give a channel one value at many positions. Its rounding error is the same at all
of them, so later layers add it up where they would average noise away.
"""

import numpy as np

from calibrant_workers.arrays import Array
from calibrant_workers.quantization.algorithms.smoothing import Rescaling
from calibrant_workers.quantization.grids import INT8

# A background is a twentieth of the positions or more, within a twentieth of a step.
_SHARE = _WIDTH = 0.05
_LEAST_ROWS = 100
_CENTRING_ROWS = 15  # The centre only spares the distances some cancellation.
_MOST_STRETCH = 2  # Stretching a quiet channel further would clip it on new data.


class Backgrounds:
    def __init__(self, rows: Array, extremes: Array) -> None:
        # Whole positions are compared, since a channel's own commonest value may be where it saturates.
        scaled = (rows - np.median(rows[:_CENTRING_ROWS], 0)) / np.maximum(extremes[1] - extremes[0], 1e-30)
        squares, span = np.square(scaled).sum(1), int(_SHARE * len(rows))
        distances = squares[:, None] + squares - 2 * scaled @ scaled.T
        densest = np.partition(distances, span)[:, span].argmin()
        alike = rows[np.argsort(distances[densest], kind="stable")[: span + 1]]
        self._values = np.median(alike, 0)
        self._widths = np.ptp(alike, 0) if len(rows) >= _LEAST_ROWS else np.inf
        self._extremes = extremes

    def aligned(self, rescaling: Rescaling, amax: float) -> Rescaling:
        """Move each centre by part of a step or, where there are none, each divisor by a little."""
        divisors, step = rescaling.divisors, np.float32(max(amax / INT8.limit, 1e-30))
        levels = rescaling(self._values) / step
        if rescaling.centres is not None:
            moves = (levels - np.rint(levels)) * step * divisors
            return Rescaling(divisors, (rescaling.centres + moves).astype(np.float32))
        levels = np.maximum(np.abs(levels), 1e-9)
        up, down = np.ceil(levels) / levels, np.floor(levels) / levels
        has_room = (up <= _MOST_STRETCH) & (up * np.abs(rescaling(self._extremes)).max(0) <= amax)
        stretches = np.where(has_room, up, np.where(down > 0, down, 1))
        is_filled = self._widths < _WIDTH * step * divisors
        return Rescaling(np.where(is_filled, divisors / stretches, divisors).astype(np.float32))
