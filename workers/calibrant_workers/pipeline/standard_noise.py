"""How noisy a graph is on the samples that choose, which is what a change to it is held against."""

from dataclasses import replace

import numpy as np

from calibrant.spec.quality import Quality
from calibrant_workers.evaluation.batches import DEFAULT_BYTES, Arrays, ReferenceBatch, take
from calibrant_workers.evaluation.gate import figure_key, sqnr_limits
from calibrant_workers.evaluation.metrics.masking import kept_tokens
from calibrant_workers.evaluation.scoring import Comparison, Yardstick
from calibrant_workers.pipeline.samples import reference_batches, yardstick
from calibrant_workers.pipeline.state import FlowState
from calibrant_workers.pipeline.task import Task

_MEASURED_SAMPLES = 32
_NARROW_VALUES = 64


def measured_batches(task: Task, state: FlowState) -> list[ReferenceBatch]:
    first = next(reference_batches(task, state, "choosing"))
    is_narrow = min(each.size for each in first.outputs.values()) < _NARROW_VALUES * first.rows
    count = _MEASURED_SAMPLES * (4 if is_narrow else 1)  # A ratio rests on the number of values behind it.
    return list(take(reference_batches(task, state, "choosing"), count, DEFAULT_BYTES // 16))


class NoisePowers:
    """For each gated output, the power of its error beside its own: in all, and in a usual sample."""

    def __init__(self, task: Task, state: FlowState) -> None:
        self._comparison = Comparison(Yardstick(yardstick(task, state).signature, Quality()))

    def add(self, batch: ReferenceBatch, actual: Arrays) -> None:
        self._comparison.add(
            replace(batch, outputs=_unpadded(batch, batch.outputs)), _unpadded(batch, actual)
        )

    @property
    def powers(self) -> list[float]:
        outputs = self._comparison.outputs
        figures = [
            (outputs[name].sqnr_db, self._comparison.closeness([figure_key("sqnr_db", name)]))
            for name in sqnr_limits(outputs, Quality())
        ]
        return [float(each) for each in 10 ** (-np.array(figures, float).ravel() / 10)]


class StandardNoise:
    """Looks on while the standard graph is measured, so that it need not be run again."""

    def __init__(self, task: Task, state: FlowState) -> None:
        self.comparison = Comparison(Yardstick(yardstick(task, state).signature, task.spec.quality))
        self.powers: list[list[float]] = []  # After each of the measured batches.
        self._noise = NoisePowers(task, state)
        self._batches = len(measured_batches(task, state)) if state.reference else 0

    def add(self, batch: ReferenceBatch, actual: Arrays) -> None:
        self.comparison.add(batch, actual)
        if len(self.powers) < self._batches:
            self._noise.add(batch, actual)
            self.powers.append(self._noise.powers)


def _unpadded(batch: ReferenceBatch, outputs: Arrays) -> Arrays:
    """Nobody reads a padding token's output, and its noise would make the rest seem cheap."""
    return {
        name: np.where(kept_tokens(batch, each.shape[1], None)[..., np.newaxis], each, 0)
        if each.ndim == 3 and len(each) == batch.rows == batch.samples
        else each
        for name, each in outputs.items()
    }
