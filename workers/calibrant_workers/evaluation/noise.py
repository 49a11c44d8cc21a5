"""The signal-to-noise ratio of one output, taken where the float output is finite and is not a mask.

Indices and flags count as one-hot vectors, so that 10 dB means that 95% of them are equal. Each part of a
joined output has a ratio of its own, since boxes in pixels would drown the scores beside them.
"""

import math
from contextlib import suppress

import numpy as np

from calibrant.manifest import OutputQuality
from calibrant_workers.arrays import Array
from calibrant_workers.evaluation.intervals import Groups
from calibrant_workers.signature import OutputSpec

DB_LIMIT = 150.0  # Stands for identical outputs, and its negative for broken ones; JSON has no infinity.
_MASK_LEVEL = -1e4
_VALUES_AT_ONCE = 1 << 16  # A language model's logits are too large to copy several times over.


def is_categorical(array: Array) -> bool:
    return array.dtype.kind == "b" or (array.dtype.kind in "iu" and array.itemsize > 1)


def decibels(signal: float, noise: float) -> float:
    if not noise:
        return DB_LIMIT
    if not signal or not math.isfinite(noise):
        return -DB_LIMIT
    return float(np.clip(10 * (math.log10(signal) - math.log10(noise)), -DB_LIMIT, DB_LIMIT))


class Noise:
    """Sums are [signal, noise, roots of the samples' noise, samples] by part. Part 0 is all the rest."""

    def __init__(self, output: OutputSpec) -> None:
        self._output = output
        self._is_index = np.array([False, *(part in output.index_parts for part in output.parts)])
        self._groups = Groups()
        self._numbers: Array = np.array(0)
        self._non_finite = 0
        self._categorical = False

    def __bool__(self) -> bool:
        return bool(self._groups)

    def add(
        self, expected: Array, actual: Array, parts: Array | None, samples: int, rows: int
    ) -> list[float]:
        """Return the dB of each sample, if the output has a row for each."""
        self._categorical = is_categorical(expected)
        # An empty list of detections has no numbers, and what is made up beside it needs them.
        self._numbers = self._numbers if parts is None else parts
        numbers = np.broadcast_to(np.array(0), expected.shape)
        with suppress(ValueError):
            numbers = np.broadcast_to(self._numbers, expected.shape)
        has_rows = expected.shape[:1] == (rows,)
        figures = []
        for row in range(samples) if has_rows else [...]:
            signal, noise = self._sums(expected[row].ravel(), actual[row].ravel(), numbers[row])
            if np.isfinite(expected[row]).any():
                self._groups.add(np.array([signal, noise, np.sqrt(noise), np.ones_like(noise)]))
            figures.append(min(decibels(signal[part], noise[part]) for part in self._counted(signal)))
        return figures if has_rows else []

    def _sums(self, expected: Array, actual: Array, numbers: Array) -> Array:
        sums = np.zeros((2, len(self._is_index)))
        if self._categorical:
            sums[:, 0] = expected.size, 2 * np.count_nonzero(expected != actual)
            return sums
        flat_numbers = numbers.ravel() if self._output.parts else None
        for start in range(0, expected.size, _VALUES_AT_ONCE):
            piece = slice(start, start + _VALUES_AT_ONCE)
            wanted, got = expected[piece].astype(np.float64), actual[piece].astype(np.float64)
            with np.errstate(invalid="ignore"):
                error = got - wanted
            counts = self._counting(wanted, error)
            wanted, error = wanted[counts], error[counts]
            if flat_numbers is None:
                sums[:, 0] += wanted @ wanted, error @ error
                continue
            squares = np.square(wanted), np.square(error)
            part = flat_numbers[piece][counts]
            is_index = self._is_index[part]
            squares[0][is_index], squares[1][is_index] = 1, 2 * (squares[1][is_index] > 0)
            sums += [np.bincount(part, each, len(self._is_index)) for each in squares]
        return sums

    def _counting(self, wanted: Array, error: Array) -> Array | slice:
        """Which values count. Usually all do, and then none need be copied."""
        is_finite = np.isfinite(error)
        if is_finite.all() and wanted.min() > _MASK_LEVEL:
            return slice(None)
        self._non_finite += int(np.count_nonzero(np.isfinite(wanted) & ~is_finite))
        is_mask: Array = (wanted <= _MASK_LEVEL) & (np.abs(error) <= -1e-3 * wanted)
        return ~is_mask & is_finite

    def _counted(self, signal: Array) -> list[int]:
        """The classes of a list's many faint detections change freely, so they are left out."""
        is_list = self._output.entries_axis is not None
        parts = [part for part in range(1, len(signal)) if not (is_list and self._is_index[part])]
        return [0, *parts] if signal[0] or not signal.any() or not parts else parts

    def quality(self) -> OutputQuality:
        total = self._groups.total
        by_part = {part: decibels(*total[:2, part]) for part in self._counted(total[0])}
        worst = min(by_part, key=by_part.__getitem__)
        interval = self._groups.estimate(lambda sums: decibels(*sums[:2, worst])).interval(
            -DB_LIMIT, DB_LIMIT
        )
        return OutputQuality(
            sqnr_db=-DB_LIMIT if self._non_finite else round(by_part[worst], 2),
            intervals={"sqnr_db": interval} if interval and not self._non_finite else {},
            parts={self._output.parts[part - 1]: round(db, 2) for part, db in by_part.items() if part},
            categorical=self._categorical,
            is_list=self._output.entries_axis is not None,
            non_finite=self._non_finite,
        )

    @property
    def closeness(self) -> float:
        """Like the ratio, but from the samples' mean error, so that a few of them do not decide it."""
        signal, _, roots, samples = self._groups.total
        parts = self._counted(signal)
        return (
            -DB_LIMIT
            if self._non_finite
            else min(decibels(signal[p], roots[p] ** 2 / samples[p]) for p in parts)
        )
