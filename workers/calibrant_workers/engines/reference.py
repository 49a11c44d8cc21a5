"""reference.npz: a few evaluation samples with the float model's outputs, and the limits for so few.

Batch N is the arrays `N/inputs/NAME`, `N/outputs/NAME`, `N/parts/NAME`, `N/samples` and `N/padding`.
"""

import io
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from calibrant.manifest import QualityReport
from calibrant.spec.quality import Gate, Quality
from calibrant.spec.shapes import Profile
from calibrant_workers.arrays import Arrays
from calibrant_workers.engines.feeds import fit, is_by_rows, rows_of
from calibrant_workers.evaluation.batches import ReferenceBatch, take
from calibrant_workers.evaluation.gate import sqnr_limits
from calibrant_workers.signature import OutputSpec, TensorSpec

REFERENCE_NAME = "reference.npz"

_GROUPS = ("inputs", "outputs", "parts")
_SAMPLES, _BYTES = 16, 4 << 20
_CHANCE_DB = 3, 9  # How far so few samples may lie under the job's own figure, at least and at most.
_TASK_DB = 20  # As for a job whose task is not known.


def choose_samples(
    batches: Callable[[], Iterable[ReferenceBatch]],
    profiles: Sequence[Profile],
    inputs: Sequence[TensorSpec],
    outputs: Sequence[OutputSpec],
    float_model: Callable[[Arrays], Arrays],
) -> list[ReferenceBatch]:
    """Some for each profile that any sample fits."""

    def few(among: Iterable[ReferenceBatch], profile: Profile) -> Iterator[ReferenceBatch]:
        left = _SAMPLES
        for batch in (piece for whole in among for piece in fit(whole, profile, inputs, outputs)):
            try:
                batch = replace(batch, outputs=batch.outputs or float_model(batch.inputs))
            except Exception:  # Not every model runs on a part of a batch. These errors share no base class.
                continue
            if is_by_rows(batch, inputs, outputs):
                affordable = max(_BYTES * batch.rows // max(batch.size, 1), 1)
                batch = rows_of(batch, np.arange(min(batch.samples, left, affordable)))
            left -= batch.samples
            yield batch

    chosen: list[ReferenceBatch] = []
    for profile in profiles or [{}]:
        if not any(few(chosen, profile)):
            chosen += take(few(batches(), profile), _SAMPLES, _BYTES // 2)
    return chosen


def dump_reference(batches: Iterable[ReferenceBatch]) -> bytes:
    arrays: dict[str, Any] = {}
    for number, batch in enumerate(batches):
        arrays[f"{number}/samples"] = np.array(batch.samples)
        arrays[f"{number}/padding"] = np.array(batch.padding)
        for group in _GROUPS:
            arrays |= {f"{number}/{group}/{name}": array for name, array in getattr(batch, group).items()}
    np.savez_compressed(content := io.BytesIO(), **arrays)
    return content.getvalue()


def load_reference(content: bytes) -> list[ReferenceBatch]:
    batches: dict[str, dict[str, Any]] = defaultdict(lambda: {group: {} for group in _GROUPS})
    with np.load(io.BytesIO(content)) as arrays:
        for key, array in arrays.items():
            number, field, *name = key.split("/", 2)
            if name:
                batches[number][field][name[0]] = array
            else:
                batches[number][field] = int(array)
    return [ReferenceBatch(**fields) for fields in batches.values()]


def limits_for(quality: QualityReport, batches: Sequence[ReferenceBatch]) -> Quality:
    """The job's limits in dB, as far as chance in these samples lets them hold.

    A task metric needs labels and many samples, so one that was met asks for outputs near the float model's.
    """
    applied, samples = quality.limits, sum(batch.samples for batch in batches)
    others = applied.others if applied else {}
    own = Quality(
        outputs=others.get("outputs", {}), **{"min_sqnr_db": applied.min_sqnr_db} if applied else {}
    )
    has_task = bool(applied and applied.drops) or own.gates_top1 or bool(others.keys() - {"outputs"})
    gates = {}
    for name, least in sqnr_limits(quality.outputs, own).items():
        if any(np.isfinite(batch.outputs[name]).any() for batch in batches):
            figure = quality.outputs[name]
            low, high = figure.intervals.get("sqnr_db", (0, 0))
            chance = np.clip((high - low) / 2 * math.sqrt(quality.samples / samples), *_CHANCE_DB)
            least = min(max(least, _TASK_DB) if has_task else least, figure.sqnr_db - float(chance))
            gates[name] = Gate(min_sqnr_db=round(least, 1))
    return Quality(min_sqnr_db=own.min_sqnr_db, outputs=gates)
