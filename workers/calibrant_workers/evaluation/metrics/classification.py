"""Top-1, which the figures `accuracy` and `agreement` are too."""

import math
from contextlib import suppress

import numpy as np

from calibrant_workers.arrays import Array, Arrays
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.evaluation.metrics.base import (
    LabelError,
    PlannedMetric,
    Scorer,
    Signature,
    class_numbers,
)
from calibrant_workers.evaluation.metrics.class_names import ClassNameError, key, unknown_name
from calibrant_workers.evaluation.metrics.scores import class_count, decide, divergence
from calibrant_workers.evaluation.noise import is_categorical

_CHANCE_ERRORS = 2.5
_LEAST_TRIALS = 8
_LEADS = (
    0.02,
    0.35,
)  # Of the way from chance to perfect: under the first is always suspect, over the second never.


class Classification(Scorer):
    takes = "scores [N, classes], or one score or class number a sample"

    def __init__(self, metric: PlannedMetric, signature: Signature) -> None:
        super().__init__(metric, signature)
        self._numbers: dict[str, int] | None = None
        self._classes = 2

    def results(self, batch: ReferenceBatch, outputs: Arrays) -> list[Array]:
        rows = self.rows(batch, outputs)
        flat = rows.reshape(len(rows), -1)
        if (
            not flat.size
            or sum(size > 1 for size in rows.shape[1:]) > 1
            or (flat.dtype.kind != "f" and flat.shape[1] > 1)
        ):
            raise self.misfit(outputs)
        return list(flat)

    def answer(self, result: Array) -> int:
        return int(decide(result, self.spec.threshold))

    def truth(self, label: Array, result: Array) -> int | None:
        if label.size > 1 and label.size == result.size and label.dtype.kind in "biuf":
            if np.count_nonzero(label == label.max()) > 1:
                raise LabelError("it marks several classes or none, where top-1 needs one")
            label = np.asarray(label.argmax())  # One-hot.
        elif label.size != 1:
            raise LabelError(f"it has {label.size} values, where one class number is needed")
        else:
            label = self._by_name(label, class_count(result))
        number = int(class_numbers(label, class_count(result)).item())
        self._classes = max(self._classes, class_count(result) or number + 1)
        return number if number >= 0 else None

    def _by_name(self, label: Array, classes: int | None) -> Array:
        if self._numbers is None:
            try:
                self._numbers = self.metric.classes.numbers(classes)
            except ClassNameError as error:
                raise LabelError(str(error), is_contrary=True) from None
        word, names = str(label.astype(str).item()).strip(), self.metric.classes
        number = None
        with suppress(ValueError):
            number = float(word) if label.dtype.kind in "US" else label.item()
        # A number is the class's own, unless the job says that such numbers are names.
        if key(word) in self._numbers and (number is None or names.given or names.folders):
            return np.asarray(self._numbers[key(word)])
        if number is None and word:
            raise LabelError(unknown_name(word, self._numbers), is_contrary=bool(names.given))
        return np.asarray(-1 if number is None or math.isnan(number) else number)

    def count(self, result: Array, truth: int) -> Array:
        return np.array([self.answer(result) == truth, 1], np.int64)

    def is_by_chance(self, value: float, trials: float) -> bool:
        chance = 1 / self._classes
        error = math.sqrt(chance * (1 - chance) / trials)
        lead = np.clip(_CHANCE_ERRORS * error / (1 - chance), *_LEADS)
        return bool(value / 100 < chance + lead * (1 - chance)) if trials >= _LEAST_TRIALS else not value

    def distance(self, expected: Array, actual: Array) -> float:
        return divergence(expected, actual)

    def words(self, answer: int) -> str:
        return f"class {answer}"


class Agreement(Classification):
    """Of any output: one with a decision for each token or pixel, or with no row for each sample, too."""

    def results(self, batch: ReferenceBatch, outputs: Arrays) -> list[Array]:
        """Each as [decisions, classes]."""
        array = outputs[self.metric.output]
        if is_categorical(array):
            array = array[..., np.newaxis].astype(np.int64)
        else:
            while array.ndim > 2 and array.shape[-1] == 1:
                array = array[..., 0]
            array = np.moveaxis(array, 1, -1) if array.ndim > 3 else array
        rows = array[: batch.samples] if array.ndim > 1 and len(array) == batch.rows else [array]
        return [row.reshape(-1, array.shape[-1]) for row in rows if row.size]

    def answer(self, result: Array) -> Array:  # type: ignore[override]
        return decide(result)

    def count(self, result: Array, truth: Array) -> Array:  # type: ignore[override]
        return np.array([(self.answer(result) == truth).sum(), len(truth)])
