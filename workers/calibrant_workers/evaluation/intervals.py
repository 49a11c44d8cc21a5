"""Confidence intervals in constant memory: the jackknife, over a fixed number of groups of samples."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

import numpy as np

from calibrant.manifest import Interval
from calibrant_workers.arrays import Array

# Student's t at 95%, for 4 to 16 groups. Importing SciPy for it would cost each task a second.
_T = (3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18, 2.16, 2.14, 2.13)
LEAST_GROUPS, _GROUPS = 4, 16


@dataclass(frozen=True)
class Estimate:
    value: float
    without_each: Array  # The value with each group in turn left out.

    def __sub__(self, other: Self) -> "Estimate":
        return Estimate(self.value - other.value, self.without_each - other.without_each)

    def interval(self, least: float, most: float, trials: float = 0) -> Interval | None:
        """A percentage of `trials` is never known more nearly than to 3 of them, even if all went alike."""
        values = self.without_each[np.isfinite(self.without_each)]
        if len(values) < LEAST_GROUPS:
            return None
        error = _T[len(values) - LEAST_GROUPS] * float(np.sqrt((len(values) - 1) * values.var()))
        error = max(error, three_of(trials)) if trials else error
        return round(max(self.value - error, least), 2), round(min(self.value + error, most), 2)


class Groups:
    """Sums of counts, which may be anything that `+` joins."""

    def __init__(self) -> None:
        self._sums: dict[int, Any] = {}
        self._added = 0
        self._turns: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._sums)

    def add(self, counts: Any, key: str | None = None) -> None:
        """Counts of one `key` are left out together."""
        turn = self._added if key is None else self._turns.setdefault(key, len(self._turns))
        group, self._added = turn % _GROUPS, self._added + 1
        self._sums[group] = self._sums[group] + counts if group in self._sums else counts

    @property
    def total(self) -> Any:
        return reduce(operator.add, self._sums.values())

    def estimate(self, figure: Callable[[Any], float], *, with_interval: bool = True) -> Estimate:
        sums = list(self._sums.values())
        left_out = range(len(sums)) if with_interval and len(sums) >= LEAST_GROUPS else ()
        others = (reduce(operator.add, sums[:group] + sums[group + 1 :]) for group in left_out)
        return Estimate(figure(self.total), np.array([figure(each) for each in others]))


def three_of(count: float) -> float:
    """In points. So many can go otherwise by chance, even where all that were seen went alike."""
    return percent(3, count)


def percent(part: float, whole: float) -> float:
    return float(100 * part / whole) if whole else np.nan
