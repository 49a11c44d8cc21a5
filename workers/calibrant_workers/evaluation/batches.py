"""Batches set aside for a job's later stages, in one file that is read a batch at a time."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from calibrant_workers.arrays import Array, Arrays

if TYPE_CHECKING:  # `calibrant verify` runs without it.
    from onnxruntime import InferenceSession

DEFAULT_BYTES = 128 * 2**20
_LEAST_TO_SPLIT = 64


class Member(NamedTuple):
    """A sample's place among those that are scored together, as a query's are."""

    group: str
    shard: str
    index_in_shard: int


@dataclass(frozen=True)
class ReferenceBatch:
    inputs: Arrays
    samples: int
    padding: int = 0  # Rows after the samples, which do not count.
    outputs: Arrays = field(default_factory=dict)  # The float model's.
    parts: Arrays = field(default_factory=dict)  # By output: the part that each value is from, broadcast.
    names: list[str] = field(default_factory=list)  # Of the samples.
    truths: dict[int, list[Array | None]] = field(default_factory=dict)  # By metric: each sample's label.
    members: list[Member] = field(default_factory=list)  # Of each sample, if a metric has groups.
    side: bool | None = None  # The half that its groups are in. The file does not have it.
    label_fault: str | None = None  # Why the job's own labels cannot be read. It is not stored.

    def run(self, session: "InferenceSession", switches: Arrays | None = None) -> Arrays:
        """Another model's outputs for this batch."""
        results = session.run(list(self.outputs), self.inputs | (switches or {}))
        return dict(zip(self.outputs, results, strict=True))

    def rebatched(self, inputs: Arrays, rows: Sequence[int], padding: int) -> "ReferenceBatch":
        """Some of the samples as other inputs, and so without outputs."""
        return ReferenceBatch(
            inputs,
            len(rows),
            padding,
            parts=self.parts,
            names=[self.names[row] for row in rows if self.names],
            truths={metric: [each[row] for row in rows] for metric, each in self.truths.items()},
            members=[self.members[row] for row in rows if self.members],
        )

    @property
    def rows(self) -> int:
        return self.samples + self.padding

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in (*self.inputs.values(), *self.outputs.values()))


def take(batches: Iterable[ReferenceBatch], samples: int, size: int | None) -> Iterator[ReferenceBatch]:
    """Stop after the batch that reaches either limit."""
    taken_samples = taken_size = 0
    for batch in batches:
        yield batch
        taken_samples += batch.samples
        taken_size += batch.size
        if taken_samples >= samples or (size and taken_size >= size):
            return


def fitting(first: ReferenceBatch, samples: int, size: int) -> int:
    """How many samples like the first to draw, so that the draw is not cut short by its size."""
    return min(samples, -(-size * first.rows // max(first.size, 1)))


def write_batches(path: Path, batches: Iterable[ReferenceBatch]) -> list[int]:
    """Return the number of samples in each batch."""
    counts = []
    with path.open("wb") as file:
        for batch in batches:
            groups = batch.inputs, batch.outputs, batch.parts
            present = [(metric, [each is not None for each in own]) for metric, own in batch.truths.items()]
            header = [batch.samples, batch.padding, batch.names, batch.members, present, *map(list, groups)]
            file.write(json.dumps(header).encode() + b"\n")
            for arrays in (*(group.values() for group in groups), *batch.truths.values()):
                for array in (each for each in arrays if each is not None):
                    np.lib.format.write_array(file, array, allow_pickle=False)
            counts.append(batch.samples)
    return counts


@dataclass(frozen=True)
class StoredBatches:
    """Of evaluation samples, some choose among candidates while the others give the figures."""

    path: Path
    sizes: list[int]  # The number of samples in each.
    progress: Callable[[float], None]
    sides: list[bool] = field(default_factory=list)  # The half that each is in, where groups decide that.

    def __iter__(self) -> Iterator[ReferenceBatch]:
        size, read = self.path.stat().st_size, np.lib.format.read_array
        with self.path.open("rb") as file:
            for _ in self.sizes:
                line = file.readline()
                self.progress(file.tell() / size)
                samples, padding, names, members, present, *groups = json.loads(line)
                inputs, outputs, parts = ({name: read(file) for name in group} for group in groups)
                truths = {metric: [read(file) if each else None for each in own] for metric, own in present}
                yield ReferenceBatch(
                    inputs, samples, padding, outputs, parts, names, truths, [*map(Member._make, members)]
                )

    def first(self, samples: int) -> "StoredBatches":
        return replace(self, sizes=self.sizes[: np.searchsorted(np.cumsum(self.sizes), samples) + 1])

    @property
    def chooses(self) -> list[bool]:
        """About half of the samples do, or all of them, where too few would be left for the figures."""
        halves, choosing = [0, 0], []
        for number, count in enumerate(self.sizes):
            choosing.append(self.sides[number] if self.sides else halves[0] <= halves[1])
            halves[not choosing[-1]] += count
        can_split = sum(halves) >= _LEAST_TO_SPLIT and min(halves) >= _LEAST_TO_SPLIT // 3
        return [chooses or not can_split for chooses in choosing]

    @property
    def choosing_sizes(self) -> list[int]:
        return list(compress(self.sizes, self.chooses))

    def choosing(self) -> Iterator[ReferenceBatch]:
        return compress(self, self.chooses)
