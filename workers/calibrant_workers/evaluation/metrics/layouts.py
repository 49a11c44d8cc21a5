"""Telling a detector's format from its outputs: their names and shapes, and their values where it has run."""

from collections.abc import Mapping, Sequence

import numpy as np

from calibrant.spec.metrics import DetectionFormat
from calibrant_workers.arrays import Arrays
from calibrant_workers.signature import OutputSpec

SCORE_OPS = ("Softmax", "LogSoftmax", "Sigmoid")
_NAMES = {
    "boxes": "box|^dets",
    "scores": "score|logit|conf|prob",
    "classes": "class|label",
    "count": "num|count",
}


def is_rt_detr(metadata: Mapping[str, str]) -> bool:
    return metadata.get("head") == "RTDETRDecoder"


def detection_format(
    outputs: Sequence[OutputSpec], output: OutputSpec, values: Arrays, metadata: Mapping[str, str]
) -> DetectionFormat | None:
    rank, middle, last = len(output.shape or ()), output.size(1), output.size(-1)
    if rank == 3 and "task" in metadata and not is_rt_detr(metadata):
        if metadata.get("end2end") == "True" or "'nms': True" in metadata.get("args", ""):
            return "nms"
        if "end2end" in metadata:  # Older exports do not say whether their head needs NMS.
            return "yolo"
    if len(outputs) > 1 and find_output(outputs, "boxes"):
        scores = find_output(outputs, "scores")
        if (
            scores is None
            or len(scores.shape or ()) != 3
            or (scores.size(-1) == 1 and find_output(outputs, "classes"))
        ):
            return "nms"
        return _with_class_scores(scores, values)
    if (rank == 3 and last == 6 and middle <= 1000) or (
        output.entries_axis == rank - 2 and (rank == 2 or "task" in metadata)
    ):
        return "nms"
    if rank != 3 or output.last_op in SCORE_OPS[:2] or not (output.parts or max(middle, last) >= 1000):
        return None
    if not last or 0 < middle <= last:
        return "yolo"
    # Behind an objectness, class scores add up to about 1 even where there is nothing.
    rows = values.get(output.name)
    return "yolo" if rows is not None and np.median(rows[..., 5:].sum(-1)) < 0.1 else "yolov5"


def _with_class_scores(scores: OutputSpec, values: Arrays) -> DetectionFormat:
    rows = values.get(scores.name)
    if rows is None:
        return "ssd" if scores.last_op in ("Sigmoid", "Softmax") else "detr"
    if rows.min() >= 0 and rows.max() <= 1:
        return "ssd"
    # Most queries find nothing. DETR says so with its last class, and RT-DETR with low logits.
    says_none = rows.shape[-1] > 1 and np.mean(rows.argmax(-1) == rows.shape[-1] - 1) > 0.5
    return "detr" if says_none or (rows.shape[-1] > 1 and np.median(rows.max(-1)) > 0) else "rt-detr"


def find_output(outputs: Sequence[OutputSpec], role: str) -> OutputSpec | None:
    """The output that holds the boxes, scores, classes or count: by the plainest name, or by its form."""

    def role_by_name(output: OutputSpec) -> str | None:
        return next(
            (each for each in ("count", "scores", "classes", "boxes") if output.is_named(_NAMES[each])), None
        )

    if named := [each for each in outputs if role_by_name(each) == role]:
        return min(named, key=lambda each: len(each.name))
    unnamed = [each for each in outputs if not role_by_name(each)]
    floats = [each for each in unnamed if each.dtype.startswith("float")]
    if role == "boxes":  # Three classes and "no object" are as wide as a box.
        fitting = [each for each in floats if len(each.shape or ()) > 1 and each.size(-1) == 4]
        return max(reversed(fitting), key=lambda each: each.last_op == "Sigmoid", default=None)
    if role == "scores":
        return next((each for each in floats if each is not find_output(outputs, "boxes")), None)
    counts = [each for each in unnamed if not each.shape or (each.size(-1) == 1 and len(each.shape) < 3)]
    return next(
        (each for each in unnamed if each not in floats and (each in counts) == (role == "count")), None
    )
