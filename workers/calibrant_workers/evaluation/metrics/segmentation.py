"""Mean IoU: over the classes that occur, of intersections and unions summed over all samples."""

from collections import Counter

import numpy as np

from calibrant_workers.arrays import Array, Arrays
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.evaluation.intervals import percent
from calibrant_workers.evaluation.metrics.base import LabelError, Scorer, class_numbers
from calibrant_workers.evaluation.metrics.scores import class_count, decide, divergence
from calibrant_workers.signature import picture_size

Pixels = Counter[tuple[str, int]]  # By "both" or "either", and class.


class Segmentation(Scorer):
    takes = "scores [N, classes, height, width], or class numbers [N, height, width]"
    counts_trials = False

    def results(self, batch: ReferenceBatch, outputs: Arrays) -> list[Array]:
        """Each as [height, width, scores]."""
        rows = self.rows(batch, outputs)
        if rows.ndim == 3 and (
            rows.dtype.kind != "f" or rows.shape[:0:-1] == picture_size(batch.inputs.values())
        ):
            return list(rows[..., np.newaxis])
        if rows.ndim < 4 or not rows.size:
            raise self.misfit(outputs)
        is_last = self.spec.class_axis == -1 or (rows.dtype.kind != "f" and rows.shape[-1] == 1)
        rows = rows if is_last else np.moveaxis(rows, 1, -1)
        if rows.dtype.kind != "f" and rows.shape[-1] > 1:
            raise self.misfit(outputs)
        return list(rows)

    def answer(self, result: Array) -> Array:
        return decide(result, self.spec.threshold)

    def truth(self, label: Array, result: Array) -> Array:
        sizes = result.shape[:-1]
        while label.ndim > len(sizes) and 1 in (label.shape[0], label.shape[-1]):
            label = label[0] if label.shape[0] == 1 else label[..., 0]
        # An output may be smaller than the picture, but by one factor throughout.
        if label.ndim != len(sizes) or not label.size or np.ptp(np.log(np.divide(label.shape, sizes))) > 0.1:
            raise LabelError(f"it is {list(label.shape)}, but the output's classes are {list(sizes)}")
        classes = class_count(result)
        if classes == 2 and self.spec.ignore is None and not (label == 1).any():
            label = np.where(label == 255, 1, label)  # A black and white picture.
        ignored = self.spec.ignore if self.spec.ignore is not None else 255 if (classes or 0) <= 255 else -1
        return class_numbers(np.where(label == ignored, np.int64(-1), label), classes)

    def count(self, result: Array, truth: Array) -> Pixels:
        answer = enlarged(self.answer(result), truth.shape)[truth >= 0]
        truth = truth[truth >= 0]
        pixels = {"both": truth[answer == truth], "either": np.concatenate([truth, answer[answer != truth]])}
        return Counter(
            {
                (kind, int(number)): int(count)
                for kind, numbers in pixels.items()
                for number, count in zip(*np.unique(numbers, return_counts=True), strict=True)
            }
        )

    def value(self, counts: Pixels) -> float:
        ious = [
            counts["both", number] / union for (kind, number), union in counts.items() if kind == "either"
        ]
        return percent(sum(ious), len(ious))

    def distance(self, expected: Array, actual: Array) -> float:
        return divergence(expected, actual)


def enlarged(classes: Array, shape: tuple[int, ...]) -> Array:
    """Resize by the nearest pixel."""
    centres = [
        ((np.arange(new) + 0.5) * old / new).astype(int)
        for old, new in zip(classes.shape, shape, strict=True)
    ]
    return classes[np.ix_(*centres)]
