"""An array in a shard, of which only the rows asked for are read."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from calibrant_workers.arrays import Array

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], Array]

UNNAMED = ""


@dataclass(frozen=True)
class Placing:
    """Where a picture lies in the model's input, so that its labels can follow it. Widths come first."""

    original: tuple[int, int]
    canvas: tuple[int, int]
    size: tuple[int, int]
    corner: tuple[int, int] = (0, 0)  # Negative where it was cropped.


@dataclass(frozen=True)
class Column:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fill: Callable[[Array, int], None]  # Fills an array with the values from a given one on, in C order.
    first: int = 0
    name: str = ""  # Of the file in an archive that it came from.
    placing: Placing | None = None

    @classmethod
    def of(cls, array: Array) -> Self:
        """Wrap an array in memory or mapped from a file, in any memory order."""
        rows = np.atleast_1d(array)
        width = max(math.prod(rows.shape[1:]), 1)

        def fill(out: Array, first: int) -> None:
            row, skipped = divmod(first, width)
            covering = rows[row : math.ceil((first + out.size) / width)]
            out[...] = covering.reshape(-1)[skipped : skipped + out.size].reshape(out.shape)

        return cls(array.shape, array.dtype, fill)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def reshaped(self, *shape: int) -> Self:
        return replace(self, shape=shape)

    def row(self, index: int) -> Self:
        return replace(self, shape=self.shape[1:], first=self.first + index * math.prod(self.shape[1:]))

    def rows(self, start: int, stop: int) -> Self:
        return self.row(start).reshaped(stop - start, *self.shape[1:])

    def read(self, allocate: Allocate = np.empty) -> Array:
        out = allocate(self.shape, self.dtype)
        if out.size:
            self.fill(out, self.first)
        return out


@dataclass(frozen=True)
class DamagedSample:
    """One entry of an archive that cannot be decoded, though the rest can."""

    reason: str


# Arrays by name that belong together: a whole .npz, one sample of a tar, one batch of a JSON list.
Part = dict[str, Column]
