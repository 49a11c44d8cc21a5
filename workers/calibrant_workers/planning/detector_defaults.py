"""The fields of a detection metric that the model's outputs show."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from calibrant.errors import CalibrantError
from calibrant.spec.metrics import Metric
from calibrant_workers.arrays import Array
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.evaluation.metrics.class_names import in_metadata
from calibrant_workers.evaluation.metrics.layouts import detection_format, find_output, is_rt_detr
from calibrant_workers.signature import OutputSpec, show_shape

_LARGEST_UNIT = 2  # A box may reach past the picture's edge.


def shown_by_detector(
    metric: Metric,
    outputs: list[OutputSpec],
    output: OutputSpec,
    run: ReferenceBatch | None,
    metadata: Mapping[str, str],
) -> dict[str, Any]:
    values = {name: each for name, each in run.outputs.items() if each.size} if run else {}
    layout = metric.format or detection_format(outputs, output, values, metadata)
    if layout is None:
        cause = f'output "{output.name}", {show_shape(output.shape)}, is of no layout that shows itself'
        raise CalibrantError("metric_mismatch", f"metric detection needs a `format`: {cause}")
    found: dict[str, Any] = {"format": layout}
    if layout in ("yolo", "yolov5"):
        if (rows := values.get(output.name)) is None or rows.ndim != 3:
            return found
        axis = 2 if layout == "yolov5" or rows.shape[1] > max(rows.shape[2], 2000) else 1
        scores = rows.shape[axis] - 4 - (layout == "yolov5")
        parts = run.parts.get(output.name) if run else None
        classes = len(in_metadata(metadata)) or _class_count(scores, outputs, parts, axis)
        found |= {"class_count": classes} if 0 < classes < scores else {}
        return found | _units(rows.take(range(4), axis))
    has_more = layout == "nms" and output.size(-1) > 6 and metadata.get("task") in ("segment", "pose")
    is_whole = has_more or (layout == "nms" and output.size(-1) in (6, 7) and len(output.shape or ()) > 1)
    found |= {"boxes": output.name} if has_more else {}
    found |= {"box_form": "centre"} if is_whole and is_rt_detr(metadata) else {}
    roles = ("boxes", "scores", "classes", "count") if layout == "nms" else ("boxes", "scores")
    found |= {role: each.name for role in roles if not is_whole and (each := find_output(outputs, role))}
    boxes = values.get(metric.boxes or found.get("boxes", output.name))
    if layout in ("ssd", "nms") and boxes is not None and boxes.ndim > 1 and boxes.shape[-1] in (4, 5, 6):
        found |= _units(boxes[..., :4])
    probabilities = values.get(metric.scores or found.get("scores", ""))
    return found | (_background(probabilities) if layout == "ssd" and probabilities is not None else {})


def _class_count(scores: int, outputs: list[OutputSpec], parts: Array | None, axis: int) -> int:
    """Each prototype of a segmenting model has a coefficient. Or the output joins boxes, classes and more."""
    if prototypes := next((each for each in outputs if len(each.shape or ()) == 4), None):
        return scores - prototypes.size(1)
    if parts is None or parts.ndim != 3 or parts.size != parts.shape[axis]:
        return 0
    sizes = np.unique(parts, return_counts=True)[1].tolist()
    return int(sizes[1]) if len(sizes) == 3 and sizes[0] == 4 and axis == 1 else 0


def _units(boxes: Array) -> dict[str, str]:
    sizes = np.abs(boxes[np.isfinite(boxes) & (boxes != 0)])
    return {"box_units": "unit"} if sizes.size and np.quantile(sizes, 0.9) <= _LARGEST_UNIT else {}


def _background(probabilities: Array) -> dict[str, str]:
    """Where they add up to 1, one class must be for nothing, and most anchors hold that."""
    if probabilities.shape[-1] < 2 or not np.allclose(probabilities.sum(-1), 1, atol=0.02):
        return {}
    first, last = (probabilities[..., end].mean() for end in (0, -1))
    return {"background": "first" if first > last else "last"}
