"""One task metric over the samples so far, for the model under test and for the float model."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from calibrant.errors import CalibrantError
from calibrant.manifest import MetricResult
from calibrant_workers.evaluation.batches import Arrays, ReferenceBatch
from calibrant_workers.evaluation.intervals import Estimate, Groups
from calibrant_workers.evaluation.metrics.base import LabelError, Scorer
from calibrant_workers.evaluation.noise import decibels
from calibrant_workers.quantization.rewriter import Array


@dataclass(frozen=True)
class Scored:
    """One sample."""

    expected: Any
    actual: Any
    truth: Any
    counts: Any
    float_counts: Any
    distance: float


def score(scorer: Scorer, batch: ReferenceBatch, actual: Arrays, labels: list[Array] | None) -> list[Scored]:
    scored = []
    results = zip(scorer.results(batch, batch.outputs), scorer.results(batch, actual), strict=True)
    for row, (wanted, got) in enumerate(results):
        try:
            truth = scorer.truth(labels[row], wanted) if labels else scorer.answer(wanted)
        except LabelError as error:
            message = f"the label of {batch.names[row]} does not fit metric {scorer.spec.type}: {error}"
            raise CalibrantError("label_mismatch", message) from None
        float_counts = scorer.count(wanted, truth) if labels else None
        scored.append(
            Scored(wanted, got, truth, scorer.count(got, truth), float_counts, scorer.distance(wanted, got))
        )
    return scored


class TaskTally:
    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer
        self._own, self._float = Groups(), Groups()
        self._distance = self._samples = 0.0

    def add(self, samples: list[Scored]) -> None:
        for sample in samples:
            self._own.add(sample.counts)
            if sample.float_counts is not None:
                self._float.add(sample.float_counts)
            self._distance += math.sqrt(sample.distance)
            self._samples += 1

    @property
    def against(self) -> Literal["labels", "float"]:
        return "labels" if self._float else "float"

    def estimate(self) -> tuple[Estimate, float] | None:
        """With the number of trials that it rests on."""
        if not self._own or not math.isfinite((own := self._own.estimate(self.scorer.value)).value):
            return None
        return own, self.scorer.trials(self._own.total)

    def result(self, *, with_interval: bool) -> MetricResult | None:
        """None where there was nothing to count, such as no object."""
        scorer = self.scorer
        if not self._own or not math.isfinite(
            (own := self._own.estimate(scorer.value, with_interval=with_interval)).value
        ):
            return None
        trials, lowest = scorer.trials(self._own.total), min(own.value, 0)
        interval = own.interval(lowest, max(own.value, 100), trials)
        result = MetricResult(
            type=scorer.spec.type,
            output=scorer.metric.output,
            value=round(own.value, 3),
            float_value=100,
            against="float",
            interval=interval,
            drop_interval=interval and (round(100 - interval[1], 2), round(100 - interval[0], 2)),
        )
        if not self._float:
            return result
        of_float = self._float.estimate(scorer.value, with_interval=with_interval)
        drop = (of_float - own).interval(-100, 100 - lowest, trials)
        return result.replace(against="labels", float_value=round(of_float.value, 3), drop_interval=drop)

    @property
    def closeness(self) -> float:
        return decibels(self._samples**2, self._distance**2)
