"""One task metric over the samples so far, for the model under test and for the float model."""

import functools
import math
from dataclasses import dataclass
from typing import Any, Literal

from calibrant.errors import CalibrantError
from calibrant.manifest import MetricResult
from calibrant.record import Problem
from calibrant_workers.arrays import Array, Arrays
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.evaluation.intervals import LEAST_GROUPS, Estimate, Groups
from calibrant_workers.evaluation.metrics.base import LabelError, Scorer
from calibrant_workers.evaluation.noise import decibels


@dataclass(frozen=True)
class Scored:
    """One sample. Without a label it has no `float_counts`, and the float model's answer is its truth."""

    scorer: Scorer
    expected: Any
    actual: Any
    truth: Any
    counts: Any
    float_counts: Any

    @functools.cached_property
    def distance(self) -> float:
        return self.scorer.distance(self.expected, self.actual)


class TaskTally:
    """With `closely` it also measures `closeness`, which takes longer than the metric."""

    def __init__(self, scorer: Scorer, *, closely: bool) -> None:
        self.scorer, self._closely = scorer, closely
        self.against: Literal["labels", "float"] = "float"
        self.samples = self.unlabelled = 0
        self.fault: LabelError | None = None  # Why a metric that nobody asked for does not fit.
        self._own, self._float = Groups(), Groups()
        self._distance = 0.0

    def add(self, batch: ReferenceBatch, actual: Arrays, labels: list[Array | None] | None) -> list[Scored]:
        try:
            samples = [] if self.fault else self._score(batch, actual, labels)
        except (LabelError, CalibrantError) as error:
            if self.scorer.metric.implied:
                if labels is None or any(each is not None for each in labels):  # Or there is nothing to fit.
                    self.fault = error if isinstance(error, LabelError) else LabelError(str(error))
                return []
            raise (
                CalibrantError("label_mismatch", str(error)) if isinstance(error, LabelError) else error
            ) from None
        self.against = "float" if labels is None else "labels"
        for row, sample in enumerate(samples):
            group = batch.members[row].group if self.scorer.spec.group else None
            self._distance += math.sqrt(sample.distance) if self._closely else 0
            if labels is not None and sample.float_counts is None:
                self.unlabelled += 1
                continue
            self.samples += 1
            self._own.add(sample.counts, group)
            if labels is not None:
                self._float.add(sample.float_counts, group)
        return samples

    def _score(
        self, batch: ReferenceBatch, actual: Arrays, labels: list[Array | None] | None
    ) -> list[Scored]:
        scorer, scored = self.scorer, []
        results = zip(scorer.results(batch, batch.outputs), scorer.results(batch, actual), strict=True)
        for row, (wanted, got) in enumerate(results):
            try:
                label = None if not labels else scorer.no_label if labels[row] is None else labels[row]
                given = None if label is None else scorer.truth(label, wanted)
            except LabelError as error:
                message = f"the label of {batch.names[row]} does not fit metric {scorer.spec.type}: {error}"
                raise LabelError(message, is_contrary=error.is_contrary) from None
            truth = scorer.answer(wanted) if given is None else given
            float_counts = None if given is None else scorer.count(wanted, truth)
            scored.append(Scored(scorer, wanted, got, truth, scorer.count(got, truth), float_counts))
        return scored

    @property
    def name(self) -> str:
        return self.scorer.metric.figure or self.scorer.spec.type

    @property
    def trials(self) -> float:
        """The things that were counted, or else the samples."""
        return (self.scorer.trials(self._own.total) or self.samples) if self._own else 0

    @property
    def has_interval(self) -> bool:
        return len(self._own) >= LEAST_GROUPS

    @property
    def is_by_chance(self) -> bool:
        """Whether the model under test does so badly on the labels that they can hardly be its own."""
        found = self.estimate(with_interval=False) if self.against == "labels" else None
        return found is not None and self.scorer.is_by_chance(found[0].value, self.trials)

    @property
    def suspicion(self) -> Problem:
        value = self._float.estimate(self.scorer.value, with_interval=False).value
        message = (
            f"the float model has only {value:.1f}% by metric {self.scorer.spec.type} of output "
            f'"{self.scorer.metric.output}", which chance would give. Check that the labels belong to these '
            "samples, that classes are numbered from 0 in the model's order, that the samples are prepared "
            "as in training, and that the model is trained"
        )
        return Problem(code="labels_suspect", message=message)

    def estimate(self, *, with_interval: bool = False) -> tuple[Estimate, float] | None:
        """With the number of trials that it rests on. None where there was nothing to count."""
        if not self._own:
            return None
        own = self._own.estimate(self.scorer.value, with_interval=with_interval)
        return (own, self.scorer.trials(self._own.total)) if math.isfinite(own.value) else None

    def result(self, *, with_interval: bool) -> MetricResult | None:
        if (found := self.estimate(with_interval=with_interval)) is None:
            return None
        (own, trials), scorer = found, self.scorer
        lowest = min(own.value, 0)
        interval = own.interval(lowest, max(own.value, 100), trials)
        result = MetricResult(
            type=self.name,
            output=scorer.metric.output,
            value=round(own.value, 3),
            float_value=100,
            against="float",
            interval=interval,
            details=scorer.details(self._own.total),
            drop_interval=interval and (round(100 - interval[1], 2), round(100 - interval[0], 2)),
        )
        if not self._float:
            return result
        of_float = self._float.estimate(scorer.value, with_interval=with_interval)
        return result.replace(
            against="labels",
            float_value=round(of_float.value, 3),
            drop_interval=(of_float - own).interval(-100, 100 - lowest, trials),
            unlabelled=self.unlabelled,
        )

    @property
    def closeness(self) -> float:
        return decibels((self.samples + self.unlabelled) ** 2, self._distance**2)
