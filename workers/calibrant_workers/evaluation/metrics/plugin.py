"""Metrics from the entry-point group `calibrant.metrics`. A job never brings code of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import EntryPoint
from typing import Any

import numpy as np

from calibrant.errors import CalibrantError
from calibrant_workers.arrays import Array, Arrays
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.evaluation.metrics.base import PlannedMetric, Scorer, Signature


class Plugin(Scorer):
    counts_trials = False

    def __init__(self, metric: PlannedMetric, signature: Signature, entry: EntryPoint) -> None:
        super().__init__(metric, signature)
        with self._blamed():
            self._own = entry.load()(**self.spec.options)

    def results(self, batch: ReferenceBatch, outputs: Arrays) -> list[Array]:
        return list(self.rows(batch, outputs))

    def answer(self, result: Array) -> Any:
        with self._blamed():
            return self._own.answer(result) if hasattr(self._own, "answer") else result

    def truth(self, label: Array, result: Array) -> Array:
        return label

    def count(self, result: Array, truth: Any) -> Array:
        with self._blamed():
            return np.array(self._own.count(result, truth), np.float64)

    def value(self, counts: Array) -> float:
        with self._blamed(), np.errstate(all="ignore"):
            return float(self._own.value(counts))

    def distance(self, expected: Array, actual: Array) -> float:
        if expected.shape != actual.shape:
            return 1
        wanted, got = (
            np.nan_to_num(each.astype(np.float64), posinf=0, neginf=0) for each in (expected, actual)
        )
        return float(np.square(wanted - got).sum() / (np.square(wanted).sum() or 1))

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            message = f'the plug-in {self.spec.type} failed on output "{self.metric.output}": {error!r:.500}'
            raise CalibrantError("metric_mismatch", message) from error
