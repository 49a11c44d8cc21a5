"""Reading detections from the outputs of the common kinds of detector.

Each sample gets an array of [left, top, right, bottom, score, class], in the pixels of the model's input.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import onnx.parser

from calibrant.spec.metrics import DetectionFormat
from calibrant_workers.arrays import Array, Arrays
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.evaluation.metrics.base import Scorer
from calibrant_workers.evaluation.metrics.scores import softmax
from calibrant_workers.graph.runtime import load_once
from calibrant_workers.signature import picture_size

SCORE, CLASS = 4, 5
_LEAST_SCORE = 0.001
_MOST_DETECTIONS = 300
_MOST_CLASSES = 2000  # A longer axis can only be the anchors.
_NMS = """
    <ir_version: 9, opset_import: ["": 19]>
    nms (float[1,A,4] boxes, float[1,C,A] scores, int64[1] most, float[1] iou, float[1] least)
    => (int64[K,3] kept) {
        kept = NonMaxSuppression(boxes, scores, most, iou, least)
    }
"""

Detections = tuple[list[Array], int | None]  # With the number of classes, where the outputs show it.


def read_yolo(scorer: Scorer, batch: ReferenceBatch, outputs: Arrays) -> Detections:
    """Centre, width and height, then with `yolov5` the objectness, then a score for each class."""
    rows, has_objectness = scorer.rows(batch, outputs), scorer.spec.format == "yolov5"
    if rows.ndim == 3:
        rows = rows.swapaxes(1, 2) if has_objectness else rows
        rows = rows.swapaxes(1, 2) if rows.shape[1] > max(rows.shape[2], _MOST_CLASSES) else rows
    if rows.ndim != 3 or rows.shape[1] < 5 + has_objectness or rows.dtype.kind != "f":
        shape = "[N, anchors, 5 + classes]" if has_objectness else "[N, 4 + classes, anchors]"
        raise scorer.misfit(outputs, f"format {scorer.spec.format} is {shape}")
    rows = rows.astype(np.float32)
    scores = rows[:, 5:] * rows[:, 4:5] if has_objectness else rows[:, 4:]
    scores = scores[:, : scorer.spec.class_count]  # Mask coefficients or keypoints may follow.
    corners = _corners(rows[:, :4].swapaxes(1, 2)) * _pixels(scorer, batch)
    return _suppressed(scorer, corners, scores), scores.shape[1]


def read_ssd(scorer: Scorer, batch: ReferenceBatch, outputs: Arrays) -> Detections:
    """Corners, and a probability for each class, before NMS."""
    scores, boxes = _scores_and_boxes(scorer, batch, outputs)
    if scorer.spec.background == "first":  # The others keep their numbers.
        scores[..., 0] = 0
    scores = scores[..., :-1] if scorer.spec.background == "last" else scores
    return _suppressed(scorer, boxes * _pixels(scorer, batch), scores.swapaxes(1, 2)), scores.shape[2]


def read_detr(scorer: Scorer, batch: ReferenceBatch, outputs: Arrays) -> Detections:
    """Logits, and boxes as centre, width and height from 0 to 1. DETR's last class is "no object"."""
    spec, (logits, boxes) = scorer.spec, _scores_and_boxes(scorer, batch, outputs)
    corners = _corners(boxes) * _pixels(scorer, batch)
    with np.errstate(all="ignore"):
        scores = softmax(logits)[..., :-1] if spec.format == "detr" else 1 / (1 + np.exp(-logits))
    found = []
    for own_corners, own in zip(corners, scores, strict=True):
        queries, classes = (np.arange(len(own)), own.argmax(1)) if spec.format == "detr" else np.nonzero(own)
        found.append(_best(own_corners[queries], own[queries, classes], classes))
    return found, scores.shape[2]


def read_after_nms(scorer: Scorer, batch: ReferenceBatch, outputs: Arrays) -> Detections:
    """Corners, score and class, in one output or several. YOLOv7's seven columns start with the sample."""
    spec = scorer.spec
    names = [spec.boxes or scorer.metric.output, *filter(None, (spec.scores, spec.classes))]
    first = outputs[names[0]]
    fits = first.ndim in (2, 3) and all(outputs[name].size == np.prod(first.shape[:-1]) for name in names[1:])
    columns = [first, *(outputs[name].reshape(*first.shape[:-1], 1) for name in names[1:])] if fits else []
    table = np.concatenate(columns, -1, dtype=np.float64) if fits else np.empty(0)
    if table.shape[-1] == 7 and table.ndim == 2 and len(names) == 1:
        return [table[table[:, 0] == row][:, [1, 2, 3, 4, 6, 5]] for row in range(batch.samples)], None
    table = table[np.newaxis] if table.ndim == 2 else table
    table = table[..., :6] if names == [spec.boxes] else table  # Mask coefficients or keypoints may follow.
    if table.shape[-1] not in (5, 6):
        cause = "format nms is [N, detections, 6], or the outputs that `boxes`, `scores` and `classes` name"
        raise scorer.misfit(outputs, cause, names[0])
    if len(table) != batch.rows:
        raise scorer.misfit(
            outputs, "it does not say which sample a detection is of; set batch_size: 1", names[0]
        )
    table = np.pad(table, ((0, 0), (0, 0), (0, 6 - table.shape[-1])))  # With no classes, there is one.
    table[..., :4] = (_corners(table[..., :4]) if spec.box_form == "centre" else table[..., :4]) * _pixels(
        scorer, batch
    )
    counts = outputs[spec.count].ravel().astype(int) if spec.count else [None] * batch.rows
    listed = [own[:count] for own, count in zip(table[: batch.samples], counts, strict=False)]
    return [own[own[:, SCORE] > 0] for own in listed], None


READERS: dict[DetectionFormat, Callable[[Scorer, ReferenceBatch, Arrays], Detections]] = {
    "yolo": read_yolo,
    "yolov5": read_yolo,
    "detr": read_detr,
    "rt-detr": read_detr,
    "ssd": read_ssd,
    "nms": read_after_nms,
}


def _pixels(scorer: Scorer, batch: ReferenceBatch) -> Array:
    """What each corner is multiplied by."""
    units = scorer.spec.box_units or ("unit" if scorer.spec.format in ("detr", "rt-detr") else "pixels")
    return np.tile((units == "unit" and picture_size(batch.inputs.values())) or (1, 1), 2)


def _scores_and_boxes(scorer: Scorer, batch: ReferenceBatch, outputs: Arrays) -> tuple[Array, Array]:
    spec = scorer.spec
    scores, boxes = (
        scorer.rows(batch, outputs, name).astype(np.float64) for name in (spec.scores, spec.boxes)
    )
    has_classes = scores.ndim == 3 and scores.shape[2] > (spec.format == "detr")
    if not has_classes or boxes.shape != (*scores.shape[:2], 4) or spec.scores == spec.boxes:
        cause = f"format {spec.format} needs `scores` [N, queries, classes] and `boxes` [N, queries, 4]"
        raise scorer.misfit(outputs, cause)
    return scores, boxes


def _suppressed(scorer: Scorer, corners: Array, scores: Array) -> list[Array]:
    """NMS on [N, anchors, 4] and [N, classes, anchors]."""
    found, limits = [], {"most": np.array([_MOST_DETECTIONS])}
    limits |= {
        "iou": np.array([scorer.spec.nms_iou], np.float32),
        "least": np.array([_LEAST_SCORE], np.float32),
    }
    for boxes, own in zip(
        *(np.nan_to_num(each, posinf=0, neginf=0) for each in (corners, scores)), strict=True
    ):
        feeds = {"boxes": boxes[np.newaxis].astype(np.float32), "scores": own[np.newaxis].astype(np.float32)}
        _, classes, anchors = _nms().run(None, feeds | limits)[0].T
        found.append(_best(boxes[anchors], own[classes, anchors], classes))
    return found


@cache
def _nms() -> Any:
    return load_once(onnx.parser.parse_model(_NMS).SerializeToString())


def _corners(boxes: Array) -> Array:
    centres, halves = boxes[..., :2].astype(np.float64), boxes[..., 2:] / 2
    return np.concatenate([centres - halves, centres + halves], -1)


def _best(corners: Array, scores: Array, classes: Array) -> Array:
    order = np.argsort(-scores, kind="stable")[:_MOST_DETECTIONS]
    return np.column_stack([corners[order], scores[order], classes[order]])
