"""Measuring a graph that may get built."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from calibrant.hardware.targets import Precision
from calibrant.manifest import QualityReport
from calibrant.spec.quality import Quality
from calibrant_workers.arrays import Arrays
from calibrant_workers.evaluation.batches import DEFAULT_BYTES, ReferenceBatch, take
from calibrant_workers.evaluation.changes import MostChanged
from calibrant_workers.evaluation.default_limits import drops_of
from calibrant_workers.evaluation.gate import NO_SAMPLES, Verdict, checks_of, figure_key, judge, sqnr_limits
from calibrant_workers.evaluation.metrics.masking import kept_tokens
from calibrant_workers.evaluation.scoring import Comparison, MetricConfig
from calibrant_workers.search.bench import Bench

_NOISE_SAMPLES = 32
_NARROW_VALUES = 64


class Measured(NamedTuple):
    verdict: Verdict
    changed: MostChanged
    typical_db: float = 0  # On the samples that choose.


def measure(
    bench: Bench,
    precision: Precision,
    model: ir.Model,
    on_choosing: Callable[[ReferenceBatch, Arrays], None] | None = None,
) -> Measured:
    """A chosen graph's figures come from the samples that had no say. It must pass on all samples too."""
    limits = bench.metric_config.limits
    whole, apart = (Comparison(bench.metric_config) for _ in range(2))
    changed = MostChanged(whole.tasks[0].scorer if whole.tasks else None)
    if bench.evaluation is None:
        unmeasured = QualityReport(precision=precision, measured=False, reason=NO_SAMPLES)
        return Measured(judge(unmeasured, limits), changed)
    choosing = Comparison(MetricConfig(bench.metric_config.signature, bench.spec.quality))
    runs = bench.simulate(model.clone()).run(bench.evaluation)
    for (batch, actual), chose in zip(runs, bench.evaluation.chooses, strict=True):
        changed.add(batch, whole.add(batch, actual))
        if bench.has_chosen and not chose:
            apart.add(batch, actual)
        if chose:
            choosing.add(batch, actual)
            if on_choosing:
                on_choosing(batch, actual)

    own = apart.report(precision)
    report = whole.report(precision, with_intervals=not own.measured or bool(drops_of(limits)))
    verdict = judge(report, limits)
    if is_apart := len(checks_of(own, limits)) == len(verdict.checks) and own.measured and not verdict.missed:
        verdict = judge(own, limits)
    elif own.measured and not drops_of(limits):
        # A miss on all samples is given as it is, and so is a metric that one half lacks.
        verdict = judge(whole.report(precision), limits)
    quality = verdict.quality.replace(chosen_on_same_samples=bench.has_chosen and not is_apart)
    return Measured(replace(verdict, quality=quality), changed, choosing.typical_db)


def noise_batches(bench: Bench) -> list[ReferenceBatch]:
    first = next(bench.samples.choosing())
    is_narrow = min(each.size for each in first.outputs.values()) < _NARROW_VALUES * first.rows
    count = _NOISE_SAMPLES * (4 if is_narrow else 1)  # A ratio rests on the number of values behind it.
    return list(take(bench.samples.choosing(), count, DEFAULT_BYTES // 16))


class NoisePowers:
    """For each gated output, the power of its error beside its own: in all, and in a usual sample."""

    def __init__(self, bench: Bench) -> None:
        self._comparison = Comparison(MetricConfig(bench.metric_config.signature, Quality()))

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


class ChoosingNoise:
    """Looks on while a graph is measured, for what a change to it is held against."""

    def __init__(self, bench: Bench) -> None:
        self.powers: list[list[float]] = []  # After each of the `noise_batches`.
        self._noise = NoisePowers(bench)
        self._batches = len(noise_batches(bench)) if bench.evaluation else 0

    def add(self, batch: ReferenceBatch, actual: Arrays) -> None:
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
