"""One run of a model over the samples, a group of layers at a time."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
import onnx_ir as ir

from calibrant_workers.arrays import Arrays, on_host
from calibrant_workers.evaluation.batches import ReferenceBatch, StoredBatches
from calibrant_workers.graph.splitting import cut_into_parts
from calibrant_workers.search.bench import Bench

Run = Callable[[ModuleType], Iterator[Arrays]]  # Each batch's activations, as that library's arrays.


@dataclass(frozen=True)
class _Carried:
    """What one part of the model leaves for the next. It waits on disk."""

    folder: Path
    names: list[str]
    samples: StoredBatches

    def save(self, number: int, seen: Arrays) -> None:
        self.folder.mkdir(exist_ok=True)
        np.savez(self.folder / f"{number}.npz", *(on_host(seen[name]) for name in self.names))

    def __iter__(self) -> Iterator[ReferenceBatch]:
        for number, size in enumerate(self.samples.sizes):
            self.samples.progress(number / len(self.samples.sizes))
            with np.load(self.folder / f"{number}.npz") as arrays:
                yield ReferenceBatch(dict(zip(self.names, arrays.values(), strict=True)), size)


def forward_pass(
    bench: Bench, model: ir.Model, groups: Sequence[list[str]], samples: StoredBatches
) -> Iterator[Run]:
    """A run for each group of tensors. Each starts where the last one stopped, so must follow all of that."""
    batches: Iterable[ReferenceBatch] = samples
    for index, (part, handed) in enumerate(cut_into_parts(model, groups)):
        carried = _Carried(bench.scratch / f"carried-{index}", handed, samples)
        yield partial(_run, bench, part, sorted({*groups[index], *handed}), batches, carried)
        if isinstance(batches, _Carried):
            shutil.rmtree(batches.folder, ignore_errors=True)
        batches = carried


def _run(
    bench: Bench,
    part: ir.Model,
    names: list[str],
    batches: Iterable[ReferenceBatch],
    carried: _Carried,
    xp: ModuleType,
) -> Iterator[Arrays]:
    for number, seen in enumerate(bench.activations(part, names, batches, xp)):
        if carried.names:
            carried.save(number, seen)
        yield seen
