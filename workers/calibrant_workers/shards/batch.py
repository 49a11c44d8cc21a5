"""A batch, and gathering usable samples into batches."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from calibrant_workers.arrays import Array
from calibrant_workers.shards.column import Placing


@dataclass(frozen=True)
class Origin:
    """Where a sample came from, and what its shard says of it."""

    index: int  # In its shard, bad samples included.
    name: str  # Of its own file, if it has one.
    placing: Placing | None
    labels: dict[str, Array | str]  # By key. Words say why that array cannot be labels.
    shard: int = 0  # Among those that are read together.


@dataclass(frozen=True)
class Batch:
    arrays: dict[str, Array]  # By input name: contiguous, and of the model's own types.
    samples: int
    padding: int = 0  # Copies of the first row that complete a fixed batch, after the real rows.
    batched: frozenset[str] = field(default_factory=frozenset)  # The inputs with a row for each sample.
    origins: tuple[Origin, ...] = ()  # One for each real sample, if the reader traces them.

    def filled_to(self, size: int, *, evenly: bool = False) -> Self:
        """`evenly` repeats all the samples in turn, for a reader that cannot leave the padding out."""
        order = [row % self.samples if evenly or row < self.samples else 0 for row in range(size)]
        return replace(self, arrays=self._taking(order), padding=size - self.samples)

    def padding_only(self) -> Self:
        """Return a whole batch of padding: it adds to any count, in proportion, what the padding added."""
        size = self.samples + self.padding
        return replace(self, arrays=self._taking([0] * size), samples=0, padding=size)

    def without(self, rows: set[int]) -> Self:
        kept = [row for row in range(self.samples) if row not in rows]
        origins = tuple(origin for row, origin in enumerate(self.origins) if row not in rows)
        return replace(self, arrays=self._taking(kept), samples=len(kept), origins=origins)

    def cut(self, start: int, stop: int) -> Self:
        """Some of the samples, with no padding."""
        arrays = self._taking(list(range(start, stop)))
        return replace(self, arrays=arrays, samples=stop - start, padding=0, origins=self.origins[start:stop])

    def can_join(self, other: "Batch") -> bool:
        return (
            bool(self.batched)
            and self.batched == other.batched
            and all(
                array.shape[1:] == other.arrays[name].shape[1:]
                if name in self.batched
                else np.array_equal(array, other.arrays[name])
                for name, array in self.arrays.items()
            )
        )

    def _taking(self, rows: list[int]) -> dict[str, Array]:
        return {name: array[rows] if name in self.batched else array for name, array in self.arrays.items()}


def join(pieces: list[Batch]) -> Batch:
    first = pieces[0]
    if len(pieces) == 1:
        return first
    joined = {name: np.concatenate([piece.arrays[name] for piece in pieces]) for name in first.batched}
    return replace(
        first,
        arrays=first.arrays | joined,
        samples=sum(piece.samples for piece in pieces),
        origins=tuple(origin for piece in pieces for origin in piece.origins),
    )


def packed(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Put the next samples in place of padding, which costs as much to run as they do."""
    short: Batch | None = None
    for batch in batches:
        size = batch.samples + batch.padding
        if short and short.samples + short.padding == size and short.can_join(batch):
            both = join([each.cut(0, each.samples) for each in (short, batch)])
            if both.samples > size:
                yield both.cut(0, size)
                both = both.cut(size, both.samples)
            batch = both.filled_to(size, evenly=True)
        elif short:
            yield short
        short = batch if batch.padding else None
        if not short:
            yield batch
    if short:
        yield short
