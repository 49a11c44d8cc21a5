"""Comparing a model's outputs with the float model's, batch by batch, for the gate's figures."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter

from calibrant.hardware.targets import Precision
from calibrant.manifest import Interval, MetricResult, OutputQuality, QualityReport
from calibrant.spec.quality import Quality
from calibrant_workers.arrays import Arrays
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.evaluation.gate import figure_key, sqnr_limits
from calibrant_workers.evaluation.matching import aligned
from calibrant_workers.evaluation.metrics.base import PlannedMetric, Signature
from calibrant_workers.evaluation.metrics.choosing import scorer_for
from calibrant_workers.evaluation.noise import DB_LIMIT, Noise
from calibrant_workers.evaluation.task_tally import Scored, TaskTally


@dataclass(frozen=True)
class MetricConfig:
    """What is measured, and the limits that it is held to."""

    signature: Signature
    limits: Quality
    metrics: list[PlannedMetric] = field(default_factory=list)


@dataclass(frozen=True)
class BatchScores:
    sqnr_db: list[float]  # Of each sample's worst output; empty if none has a row for each.
    scored: list[list[Scored]]  # By metric.


class Comparison:
    """`closely` is needed for the `closeness` of a task's figure."""

    def __init__(self, metric_config: MetricConfig, *, closely: bool = False) -> None:
        outputs, self._limits = metric_config.signature.outputs, metric_config.limits
        self._axes = {each.name: each.entries_axis for each in outputs if each.entries_axis is not None}
        self._noise = {each.name: Noise(each) for each in outputs}
        self.tallies = [
            TaskTally(scorer_for(metric, metric_config.signature), closely=closely)
            for metric in metric_config.metrics
        ]
        self.tasks = [each for each in self.tallies if not each.scorer.metric.figure]
        self.samples = 0
        self.saw_values = False  # Finite or not. A detector that finds nothing gives none.

    def add(self, batch: ReferenceBatch, actual: Arrays) -> BatchScores:
        self.samples += batch.samples
        self.saw_values |= any(output.size for output in batch.outputs.values())
        measured = {name: each for name, each in batch.outputs.items() if name in self._noise}
        expected, matched = aligned(measured, actual, self._axes, batch.rows)
        by_output, scored = [], []
        for name, wanted in expected.items():
            figures = self._noise[name].add(
                wanted, matched[name], batch.parts.get(name), batch.samples, batch.rows
            )
            by_output += [figures] if figures else []
        for number, tally in enumerate(self.tallies):
            labels = tally.scorer.metric.labels(number, batch)
            if not tally.scorer.metric.figure:
                scored.append(tally.add(batch, actual, labels))
            elif tally.scorer.metric.output in expected:
                tally.add(replace(batch, outputs=expected), matched, labels)
        return BatchScores([min(each) for each in zip(*by_output, strict=True)], scored)

    @property
    def outputs(self) -> dict[str, OutputQuality]:
        outputs = {name: noise.quality() for name, noise in self._noise.items() if noise}
        for tally in self.tallies:
            if tally.scorer.metric.figure and (name := tally.scorer.metric.output) in outputs:
                outputs[name] = _with_figure(outputs[name], tally.result(with_interval=True))
        return outputs

    @property
    def sqnr_db(self) -> float | None:
        """The worst of the outputs that the gate applies to."""
        outputs = self.outputs
        return min((outputs[name].sqnr_db for name in sqnr_limits(outputs, self._limits)), default=None)

    @property
    def typical_db(self) -> float:
        """The same, from the samples' mean error. With a few hard samples, `sqnr_db` moves 6 dB by chance."""
        gated = sqnr_limits(self.outputs, self._limits)
        return min((self._noise[name].closeness for name in gated), default=DB_LIMIT)

    def report(self, precision: Precision, *, with_intervals: bool = True) -> QualityReport:
        """Without `with_intervals`, the task metrics have none, since mAP takes seconds for its own."""
        if not (outputs := self.outputs):
            reason = "the float model's outputs are empty on the evaluation data"
            return QualityReport(precision=precision, measured=False, reason=reason, samples=self.samples)
        gated = [outputs[name] for name in sqnr_limits(outputs, self._limits)]
        figures = {}
        intervals: dict[str, Interval] = {}
        for name, among in (
            ("sqnr_db", gated),
            ("agreement", outputs.values()),
            ("accuracy", outputs.values()),
        ):
            if having := [each for each in among if getattr(each, name) is not None]:
                worst = min(having, key=attrgetter(name))
                figures[name] = getattr(worst, name)
                intervals |= {name: worst.intervals[name]} if name in worst.intervals else {}
        return QualityReport(
            precision=precision,
            measured=True,
            **figures,
            intervals=intervals,
            outputs=outputs,
            metrics=[result for task in self.tasks if (result := task.result(with_interval=with_intervals))],
            samples=self.samples,
        )

    def closeness(self, keys: Sequence[str]) -> float | None:
        """How near the float model's the things are that these figures rest on, in dB.

        A figure such as top-1 moves only when an answer flips, so a few samples would decide by it.
        """
        by_key = {
            figure_key("sqnr_db", name): noise.closeness for name, noise in self._noise.items() if noise
        }
        by_key |= {figure_key(each.name, each.scorer.metric.output): each.closeness for each in self.tallies}
        found = [by_key[key] for key in keys if key in by_key]
        return sum(found) / len(found) if found else None


def _with_figure(output: OutputQuality, result: MetricResult | None) -> OutputQuality:
    if result is None:
        return output
    figures, intervals = {result.type: result.value}, {result.type: result.interval}
    if result.against == "labels":
        figures["float_accuracy"], intervals["accuracy_drop"] = result.float_value, result.drop_interval
    return output.replace(
        **{name: round(value, 2) for name, value in figures.items()},
        intervals=output.intervals | {name: span for name, span in intervals.items() if span},
    )
