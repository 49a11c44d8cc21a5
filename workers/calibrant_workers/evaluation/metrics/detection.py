"""COCO's mAP over IoU 0.5 to 0.95, by pycocotools.

It matches one picture at a time, so that only each detection's score, class and hits are kept: 16 bytes.
"""

import io
import itertools
from contextlib import redirect_stdout
from typing import Any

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
from calibrant_workers.evaluation.metrics.detectors import CLASS, READERS, SCORE
from calibrant_workers.shards.picture_inputs import box_scales

CROWD = 4  # In a truth, which has this flag where a detection has its score.
_THRESHOLDS = 10
_BITS = 1 << np.arange(_THRESHOLDS)[:, np.newaxis]
_OBJECT = np.inf  # The score of an entry that stands for a true object.
_ENTRY = np.dtype([("score", "f4"), ("picture", "i4"), ("class", "i4"), ("hits", "u2"), ("ignored", "u2")])


class Detection(Scorer):
    def __init__(self, metric: PlannedMetric, signature: Signature) -> None:
        super().__init__(metric, signature)
        self.classes: int | None = None
        self._pictures = itertools.count()

    def results(self, batch: ReferenceBatch, outputs: Arrays) -> list[Array]:
        assert self.spec.format is not None
        found, self.classes = READERS[self.spec.format](self, batch, outputs)
        if self.spec.labels and (scales := box_scales(batch.inputs)) is not None:
            found = [own * [*scale, 1, 1] for own, scale in zip(found, itertools.cycle(scales))]
        return [own[np.isfinite(own).all(1)] for own in found]

    def answer(self, result: Array) -> Array:
        """As many as COCO's 100 of a class, so that the float model scores 100 against itself."""
        boxes = result[(result[:, SCORE] >= self.spec.min_score) & (_sized(result)[:, 2:] > 0).all(1)]
        boxes = boxes[np.argsort(-boxes[:, SCORE], kind="stable")[:100]]
        boxes[:, CROWD] = 0
        return boxes

    def truth(self, label: Array, result: Array) -> Array:
        """Corners and class, and from a file also whether it is a crowd."""
        if label.dtype.kind not in "iuf" or (
            label.size and label.shape[-1:] != (6 if self.spec.labels else 5,)
        ):
            raise LabelError(
                f"it is {list(label.shape)}, where rows of [left, top, right, bottom, class] are needed"
            )
        rows = label.reshape(-1, label.shape[-1] if label.size else 5).astype(np.float64)
        rows = rows[(rows[:, 4] >= 0) & rows[:, :4].any(1)]  # The rest is padding.
        if not (_sized(rows)[:, 2:] >= 0).all():
            raise LabelError("a box ends before it starts; give corners, not a width and height")
        crowd = rows[:, 5] if rows.shape[1] > 5 else np.zeros(len(rows))
        return np.column_stack([rows[:, :4], crowd, class_numbers(rows[:, 4], self.classes)])

    def count(self, result: Array, truth: Array) -> list[Array]:
        classes = np.union1d(result[:, CLASS], truth[:, CLASS]).astype(int).tolist()
        picture, entries = next(self._pictures), [np.empty(0, _ENTRY)]
        for matched in _evaluated(truth, result, classes, most=100).evalImgs:
            objects, found = np.count_nonzero(matched["gtIgnore"] == 0), len(matched["dtScores"])
            own = np.zeros(found + objects, _ENTRY)
            own["picture"], own["class"] = picture, matched["category_id"]
            own["score"] = [*matched["dtScores"], *[_OBJECT] * objects]
            own["hits"][:found] = (_BITS * (matched["dtMatches"] > 0)).sum(0)
            own["ignored"][:found] = (_BITS * matched["dtIgnore"]).sum(0)
            entries.append(own)
        return [np.concatenate(entries)]

    def value(self, counts: list[Array]) -> float:
        entries = np.concatenate(counts)
        entries = entries[np.lexsort((entries["picture"], -entries["score"]))]
        classes = np.unique(entries["class"][entries["score"] == _OBJECT]).tolist()
        if not classes:
            return np.nan
        evaluation = _evaluated(np.empty((0, 6)), np.empty((0, 6)), classes, most=len(entries))
        evaluation.evalImgs = [_as_one_picture(entries[entries["class"] == number]) for number in classes]
        with redirect_stdout(io.StringIO()):
            evaluation.accumulate()
        return float(100 * evaluation.eval["precision"].mean())

    def trials(self, counts: list[Array]) -> float:
        return float(sum(np.count_nonzero(entries["score"] == _OBJECT) for entries in counts))

    def distance(self, expected: Array, actual: Array) -> float:
        """How far each sure detection of either model is from its likest in the other."""
        from pycocotools import mask  # Most jobs never need it.

        errors = []
        for own, other in ((expected, actual), (actual, expected)):
            sure = own[own[:, SCORE] >= self.spec.min_score]
            if len(sure) and len(other):
                ious = mask.iou(_sized(sure), _sized(other), [0] * len(other))
                ious *= sure[:, CLASS, np.newaxis] == other[:, CLASS]
                gaps = np.square(1 - np.nan_to_num(ious)) + np.square(
                    sure[:, SCORE, np.newaxis] - other[:, SCORE]
                )
                errors += gaps.min(1).clip(max=1).tolist()
            else:
                errors += [1.0] * len(sure)
        return float(np.mean(errors)) if errors else 0

    def words(self, answer: Array) -> str:
        return f"{len(answer)} object{'s' * (len(answer) != 1)}"


def _sized(boxes: Array) -> Array:
    """As COCO has them: left, top, width and height."""
    return np.column_stack([boxes[:, :2], boxes[:, 2:4] - boxes[:, :2]])


def _evaluated(truth: Array, result: Array, classes: list[int], most: int) -> Any:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def dataset(boxes: Array, fifth: str) -> Any:
        coco = COCO()
        annotations = [
            {
                "id": number,
                "image_id": 0,
                "category_id": int(row[CLASS]),
                "bbox": box,
                "area": 1,
                fifth: row[4],
            }
            for number, (row, box) in enumerate(zip(boxes.tolist(), _sized(boxes).tolist(), strict=True), 1)
        ]
        coco.dataset = {
            "images": [{"id": 0}],
            "categories": [{"id": c} for c in classes],
            "annotations": annotations,
        }
        coco.createIndex()
        return coco

    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(dataset(truth, "iscrowd"), dataset(result, "score"), "bbox")
        evaluation.params.areaRng, evaluation.params.maxDets = evaluation.params.areaRng[:1], [most]
        evaluation.evaluate()
    return evaluation


def _as_one_picture(entries: Array) -> dict[str, Array]:
    """One class's entries, the highest score first. Misses after the last hit change nothing."""
    objects, found = entries[entries["score"] == _OBJECT], entries[entries["score"] != _OBJECT]
    found = found[: np.flatnonzero(found["hits"]).max(initial=0) + 1]
    return {
        "dtScores": found["score"],
        "dtMatches": found["hits"] & _BITS,
        "dtIgnore": found["ignored"] & _BITS,
        "gtIgnore": np.zeros(len(objects)),
    }
