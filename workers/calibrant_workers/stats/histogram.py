"""The statistics of one tensor: integer counts in fixed bins, with the exact finite minimum and maximum."""

from bisect import bisect_left
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from calibrant_workers.stats import masks
from calibrant_workers.stats.bins import (
    BIN_COUNT,
    NAN_BIN,
    NEGATIVE,
    NEGINF_BIN,
    POSINF_BIN,
    Bins,
    Counts,
    Floats,
    bin_of,
    magnitude_edges,
)

_NON_FINITE_SPANS = ((POSINF_BIN, NEGATIVE), (NEGINF_BIN, BIN_COUNT))


@dataclass(frozen=True)
class Magnitudes:
    """The histogram of |x| over a tensor's ordinary values: occupied bins only, ascending."""

    low: Floats
    high: Floats
    counts: Counts

    @property
    def centres(self) -> Floats:
        return (self.low + self.high) / 2

    @property
    def peak(self) -> float:
        return float(self.high[-1]) if len(self.high) else 0.0


@dataclass(frozen=True, eq=False)
class TensorStats:
    """Only finite values are in `bins`, `counts`, `count`, `min` and `max`."""

    bins: Bins = field(default_factory=lambda: np.empty(0, np.int32))  # Occupied ones, ascending.
    counts: Counts = field(default_factory=lambda: np.empty(0, np.int64))
    min: float | None = None
    max: float | None = None
    nan: int = 0
    posinf: int = 0
    neginf: int = 0

    @classmethod
    def of(cls, values: NDArray[Any]) -> Self:
        """Count with NumPy alone. This is the definition, which the compiled collectors have to match."""
        with np.errstate(over="ignore", invalid="ignore"):
            widened = np.asarray(values).astype(np.float32).ravel()
        bins, counts = np.unique(bin_of(widened), return_counts=True)
        finite = widened[np.isfinite(widened)]
        return cls.from_bins(bins, counts, finite.min(initial=np.inf), finite.max(initial=-np.inf))

    @classmethod
    def from_bins(cls, bins: Bins, counts: Counts, low: float, high: float) -> Self:
        """Take ascending bins, the non-finite ones among them, and the finite extremes if there are any."""
        found: dict[int, int] = {}
        if any(bisect_left(bins, first) != bisect_left(bins, end) for first, end in _NON_FINITE_SPANS):
            special = (bins & POSINF_BIN) == POSINF_BIN
            found = dict(zip(bins[special].tolist(), counts[special].tolist(), strict=True))
            bins, counts = bins[~special], counts[~special]
        # Adding 0.0 turns -0.0 into 0.0; they compare equal, so which came first would otherwise show.
        extremes = (float(low) + 0.0, float(high) + 0.0) if len(bins) else (None, None)
        return cls(bins, counts, *extremes, *(found.get(key, 0) for key in (NAN_BIN, POSINF_BIN, NEGINF_BIN)))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, TensorStats)
            and (self.min, self.max) == (other.min, other.max)
            and (self.nan, self.posinf, self.neginf) == (other.nan, other.posinf, other.neginf)
            and np.array_equal(self.bins, other.bins)
            and np.array_equal(self.counts, other.counts)
        )

    @property
    def count(self) -> int:
        return int(self.counts.sum())

    @property
    def carries_mask(self) -> bool:
        return masks.infinities_are_mask(self.neginf, self.posinf) or self._ordinary_bins < len(self.bins)

    def magnitudes(self) -> tuple[Floats, Counts]:
        """Return the bin centres of |x| and their counts, for the ordinary values."""
        return self.ordinary.centres, self.ordinary.counts

    @cached_property
    def ordinary(self) -> Magnitudes:
        """The finite values that are not a mask."""
        signed, signed_counts = self.bins[: self._ordinary_bins], self.counts[: self._ordinary_bins]
        bins, position = np.unique(signed & (NEGATIVE - 1), return_inverse=True)
        counts = np.zeros(len(bins), np.int64)
        np.add.at(counts, position, signed_counts)
        low, high = magnitude_edges(bins)
        high[bins == 0] = 0  # Zeros, and values under 5e-41 that no scale could tell from them.
        if len(bins) and bins[-1]:
            high[-1] = self._peak(signed)
        return Magnitudes(low, high, counts)

    @cached_property
    def _ordinary_bins(self) -> int:
        return masks.ordinary_bins(self.bins) if len(self.bins) else 0

    def _peak(self, signed: Bins) -> float:
        assert self.min is not None
        assert self.max is not None
        if len(signed) == len(self.bins):
            return max(self.max, -self.min)
        # The exact minimum is the mask's, so the last ordinary bin's edge stands in for it.
        negative_peak = float(magnitude_edges(signed[-1:])[1][0]) if signed[-1] > NEGATIVE else 0.0
        return max(self.max, negative_peak)


Statistics = dict[str, TensorStats]
