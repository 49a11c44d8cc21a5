"""What a task metric does, a sample at a time."""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from calibrant.errors import CalibrantError
from calibrant.record import Record
from calibrant.spec.metrics import Metric
from calibrant_workers.arrays import Array, Arrays
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.evaluation.intervals import percent
from calibrant_workers.evaluation.metrics.class_names import ClassNames
from calibrant_workers.signature import PRESENT, OutputSpec, TensorSpec, show_shape

Figure = Literal["agreement", "accuracy"]
JOB_LABELS = -1  # In place of a metric's number: the labels that the job has without any metric.
_SUSPECT_VALUE = 10


class PlannedMetric(Record):
    spec: Metric
    output: str
    found: dict[str, Any] = {}  # Fields that the spec leaves out, as the model shows them.
    charset: list[str] = []
    classes: ClassNames = ClassNames()
    implied: str | None = None  # Where nobody asked for it, what it is against: "labels" or "float".
    figure: Figure | None = None  # The output's figure that it gives, in place of a place among the metrics.

    def labels(self, number: int, batch: ReferenceBatch) -> list[Array | None] | None:
        if self.implied == "labels":
            return batch.truths.get(JOB_LABELS, [None] * batch.samples)
        return None if self.implied else batch.truths.get(number)

    @property
    def described(self) -> dict[str, Any]:
        return self.spec.model_dump(mode="json", exclude_defaults=True) | self.found | {"output": self.output}


@dataclass(frozen=True)
class Signature:
    inputs: list[TensorSpec]
    outputs: list[OutputSpec]

    @classmethod
    def measured(cls, inputs: list[TensorSpec], outputs: list[OutputSpec], is_decoder: bool) -> "Signature":
        """Attention reads the same keys and values that a decoder gives out, so its logits speak for them."""
        return cls(inputs, [each for each in outputs if not (is_decoder and each.name.startswith(PRESENT))])

    def as_run(self, batch: ReferenceBatch) -> "Signature":
        """With the shapes of a real batch, since exporters often leave an output's sizes open."""
        return Signature(
            self.inputs, [each.replace(shape=list(batch.outputs[each.name].shape)) for each in self.outputs]
        )


class LabelError(Exception):
    """A label that does not fit. Whoever knows the sample adds its name."""

    def __init__(self, message: str, *, is_contrary: bool = False) -> None:
        super().__init__(message)
        self.is_contrary = is_contrary  # It is a class, and not one of the model's.


class Scorer(ABC):
    """A sample's *result* is what the model gave for it, and an *answer* is in the form of a label."""

    takes = ""  # The output that it can read, in words.
    counts_trials = True  # Whether `trials` is of things that are right or wrong.
    no_label: Array | None = None  # What stands for a missing label, if such a sample still has a part.

    def __init__(self, metric: PlannedMetric, signature: Signature) -> None:
        self.metric, self.signature = metric, signature
        self.spec = metric.spec.model_copy(update=metric.found)

    def declared(self, name: str) -> OutputSpec:
        return next(each for each in self.signature.outputs if each.name == name)

    @abstractmethod
    def results(self, batch: ReferenceBatch, outputs: Arrays) -> list[Any]:
        """One for each sample."""

    @abstractmethod
    def answer(self, result: Any) -> Any: ...

    @abstractmethod
    def truth(self, label: Array, result: Any) -> Any:
        """Check a label against the float model's result. Return it as an answer, or None for no label."""

    @abstractmethod
    def count(self, result: Any, truth: Any) -> Any:
        """Something that `+` joins over samples. Unless `value` says otherwise, [right, trials]."""

    @abstractmethod
    def distance(self, expected: Any, actual: Any) -> float:
        """A squared distance between two results, which grows before the answer changes."""

    def value(self, counts: Any) -> float:
        """In percent, or NaN if there was nothing to count."""
        return percent(*counts)

    def trials(self, counts: Any) -> float:
        return float(counts[1]) if self.counts_trials else 0

    def details(self, counts: Any) -> dict[str, float]:
        return {}

    def is_by_chance(self, value: float, trials: float) -> bool:
        return value < _SUSPECT_VALUE

    def words(self, answer: Any) -> str:
        return ""

    def rows(self, batch: ReferenceBatch, outputs: Arrays, name: str | None = None) -> Array:
        """An output with the samples first, as a time-first one does not have them."""
        name = name or self.metric.output
        array, declared = outputs[name], self.declared(name)
        batch_names = {each.shape[each.named_batch_axis or 0] for each in self.signature.inputs if each.shape}
        named = [
            axis
            for axis, size in enumerate(declared.shape or ())
            if isinstance(size, str) and size in batch_names
        ]
        array = array.astype(np.int64) if declared.last_op == "ArgMax" else array
        for axis in (*named[:1], declared.named_batch_axis or 0, 0, 1):
            if array.shape[axis : axis + 1] == (batch.rows,):
                return np.moveaxis(array, axis, 0)[: batch.samples]
        if batch.rows == 1:
            return array[np.newaxis]
        raise self.misfit(outputs, f"it has no axis for the {batch.rows} samples", name)

    def misfit(self, outputs: Arrays, cause: str = "", name: str | None = None) -> CalibrantError:
        name = name or self.metric.output
        found = f'output "{name}", {outputs[name].dtype} {show_shape(outputs[name].shape)}'
        cause = cause or f"it takes {self.takes}; name another `output` or choose another type"
        return CalibrantError("metric_mismatch", f"metric {self.spec.type} does not fit {found}: {cause}")


def class_numbers(label: Array, classes: int | None) -> Array:
    """Negative numbers mark what does not count."""
    with suppress(ValueError):
        label = label.astype(np.float64) if label.dtype.kind in "US" else label
    if label.dtype.kind not in "biuf" or not (np.isfinite(label).all() and (label % 1 == 0).all()):
        raise LabelError(f"it holds {label.ravel()[:3].tolist()!r:.100}, where class numbers are needed")
    if classes and label.max(initial=0) >= classes:
        cause = f"it has class {label.max():g}, but the model's classes are 0 to {classes - 1}"
        advice = "; if the labels count from 1, take 1 off each" * bool(label.max() == classes)
        raise LabelError(cause + advice, is_contrary=True)
    return label.astype(np.int64)
