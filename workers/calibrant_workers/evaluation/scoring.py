"""Comparing a model's outputs with the float model's, batch by batch, for the gate's figures."""

from dataclasses import dataclass, field
from operator import attrgetter

from calibrant.hardware.targets import Precision
from calibrant.manifest import Interval, OutputQuality, QualityReport
from calibrant.spec.quality import Gate, Quality
from calibrant_workers.evaluation.batches import Arrays, ReferenceBatch
from calibrant_workers.evaluation.gate import figure_key, sqnr_limits
from calibrant_workers.evaluation.matching import aligned
from calibrant_workers.evaluation.metrics.base import PlannedMetric, Signature
from calibrant_workers.evaluation.metrics.choosing import scorer_for
from calibrant_workers.evaluation.noise import Noise
from calibrant_workers.evaluation.task_tally import Scored, TaskTally, score
from calibrant_workers.evaluation.top1 import TopOne


@dataclass(frozen=True)
class Yardstick:
    """What is measured, and the limits that it is held to."""

    signature: Signature
    limits: Quality
    metrics: list[PlannedMetric] = field(default_factory=list)


@dataclass(frozen=True)
class BatchScores:
    sqnr_db: list[float]  # Of each sample's worst output; empty if none has a row for each.
    scored: list[list[Scored]]  # By metric.


class Comparison:
    def __init__(self, yardstick: Yardstick) -> None:
        outputs, self._limits = yardstick.signature.outputs, yardstick.limits
        self._axes = {each.name: each.entries_axis for each in outputs if each.entries_axis is not None}
        self._noise = {each.name: Noise(each) for each in outputs}
        self._top1 = {each.name: TopOne(is_gated=self._limits.gates_top1) for each in outputs}
        self.tasks = [TaskTally(scorer_for(metric, yardstick.signature)) for metric in yardstick.metrics]
        self._embeddings = {each.output for each in yardstick.metrics if each.spec.type == "embedding"}
        self._embeddings -= {each.output for each in yardstick.metrics if each.spec.type != "embedding"}
        self.samples = 0
        self.saw_values = False  # Finite or not. A detector that finds nothing gives none.

    def add(self, batch: ReferenceBatch, actual: Arrays) -> BatchScores:
        self.samples += batch.samples
        self.saw_values |= any(output.size for output in batch.outputs.values())
        expected, matched = aligned(batch.outputs, actual, self._axes, batch.rows)
        by_output = []
        for name, wanted in expected.items():
            figures = self._noise[name].add(
                wanted, matched[name], batch.parts.get(name), batch.samples, batch.rows
            )
            by_output += [figures] if figures else []
            if self._limits.gates_top1 or name not in self._embeddings:
                self._top1[name].add(wanted, matched[name], batch)
        scored = [score(task.scorer, batch, actual, batch.truths.get(n)) for n, task in enumerate(self.tasks)]
        for task, samples in zip(self.tasks, scored, strict=True):
            task.add(samples)
        return BatchScores([min(each) for each in zip(*by_output, strict=True)], scored)

    @property
    def outputs(self) -> dict[str, OutputQuality]:
        return {
            name: self._top1[name].added_to(noise.quality(), with_agreement=self._decides(name))
            for name, noise in self._noise.items()
            if noise
        }

    @property
    def sqnr_db(self) -> float | None:
        """The worst of the outputs that the gate applies to."""
        outputs = self.outputs
        return min((outputs[name].sqnr_db for name in sqnr_limits(outputs, self._limits)), default=None)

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

    def closeness(self, keys: list[str]) -> float | None:
        """How near the float model's the things are that these figures rest on, in dB.

        A figure such as top-1 moves only when an answer flips, so a few samples would decide by it.
        """
        by_key = {
            figure_key("sqnr_db", name): noise.closeness for name, noise in self._noise.items() if noise
        }
        for name, top1 in self._top1.items():
            by_key |= {figure_key(figure, name): top1.closeness for figure in ("agreement", "accuracy")}
        by_key |= {figure_key(t.scorer.spec.type, t.scorer.metric.output): t.closeness for t in self.tasks}
        found = [by_key[key] for key in keys if key in by_key]
        return sum(found) / len(found) if found else None

    def top1(self, figure: str) -> dict[str, TopOne]:
        """The outputs for which this figure is given."""
        return {
            name: each for name, each in self._top1.items() if figure == "accuracy" or self._decides(name)
        }

    def _decides(self, name: str) -> bool:
        """Top-1 agreement says little of an embedding, so it is given for such outputs only on request."""
        classifiers = {output for output, top1 in self._top1.items() if top1.is_classifier} - self._embeddings
        asked = self._limits.outputs.get(name, Gate()).min_agreement is not None
        return name in classifiers or asked or (not classifiers and self._limits.min_agreement is not None)
