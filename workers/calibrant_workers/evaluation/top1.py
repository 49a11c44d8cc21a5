"""Top-1 agreement with the float model, and accuracy on class numbers, for one output."""

import numpy as np

from calibrant.manifest import OutputQuality
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.evaluation.intervals import Estimate, Groups, percent
from calibrant_workers.evaluation.metrics.scores import divergence
from calibrant_workers.evaluation.noise import decibels, is_categorical
from calibrant_workers.quantization.rewriter import Array

_DECISIONS, _AGREED, _LABELLED, _CORRECT, _FLOAT_CORRECT = range(5)
_FIGURES = {
    "agreement": (_AGREED, _DECISIONS),
    "accuracy": (_CORRECT, _LABELLED),
    "float_accuracy": (_FLOAT_CORRECT, _LABELLED),
}


class TopOne:
    def __init__(self, *, is_gated: bool) -> None:
        self.is_classifier = False
        self._is_gated = is_gated
        self._groups = Groups()
        self._distance = self._samples = 0.0

    def add(self, expected: Array, actual: Array, batch: ReferenceBatch) -> None:
        if expected.shape[:1] == (batch.rows,):
            expected, actual = expected[: batch.samples], actual[: batch.samples]
        while expected.ndim > 2 and expected.shape[-1] == 1:
            expected, actual = expected[..., 0], actual[..., 0]
        axis = 1 if expected.ndim > 3 else -1
        scores = (
            []
            if is_categorical(expected)
            else [np.moveaxis(each, axis, -1) for each in (expected, actual) if each.ndim > 1]
        )
        if not expected.size or not (is_categorical(expected) or (scores and scores[0].shape[-1] > 1)):
            return
        self.is_classifier = not scores or expected.ndim == 2
        wanted, got = (each.argmax(-1) for each in scores) if scores else (expected, actual)
        labels = batch.labels if batch.labels is not None and batch.labels.size == wanted.size else None
        units = batch.samples if wanted.shape[:1] == (batch.samples,) else 1
        wanted, got = wanted.reshape(units, -1), got.reshape(units, -1)
        for row in range(units):
            truth = None if labels is None else labels.reshape(units, -1)[row]
            right = (
                [0, 0, 0]
                if truth is None
                else [truth.size, (got[row] == truth).sum(), (wanted[row] == truth).sum()]
            )
            agreed = (wanted[row] == got[row]).sum()
            self._groups.add(np.array([wanted[row].size, agreed, *right]))
            if self._is_gated:
                own = [each[row] if units > 1 else each for each in scores]
                self._distance += np.sqrt(divergence(*own) if own else 1 - agreed / wanted[row].size)
                self._samples += 1

    def estimate(self, figure: str) -> tuple[Estimate, float] | None:
        """With the number of trials that it rests on."""
        part, whole = _FIGURES[figure]
        if not self._groups or not (trials := self._groups.total[whole]):
            return None
        return self._groups.estimate(lambda sums: percent(sums[part], sums[whole])), trials

    def added_to(self, quality: OutputQuality, *, with_agreement: bool) -> OutputQuality:
        figures, intervals = {}, dict(quality.intervals)
        for name in _FIGURES:
            if (with_agreement or name != "agreement") and (found := self.estimate(name)):
                estimate, trials = found
                figures[name] = round(estimate.value, 2)
                if interval := estimate.interval(0, 100, trials):
                    intervals[name] = interval
        return quality.replace(**figures, intervals=intervals)

    @property
    def closeness(self) -> float:
        return decibels(self._samples**2, self._distance**2)
