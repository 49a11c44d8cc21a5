"""The fields of a metric that a spec may leave out, since the model or its labels show them."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from calibrant.spec.metrics import Metric
from calibrant_workers.arrays import Array, Arrays
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.evaluation.metrics.base import PlannedMetric, Signature
from calibrant_workers.planning.detector_defaults import shown_by_detector
from calibrant_workers.signature import OutputSpec, is_channels_last, picture_size

_LINEAR_OPS = ("Add", "Conv", "ConvTranspose", "Gemm", "MatMul")


def shown_by_model(
    metric: Metric,
    signature: Signature,
    output: OutputSpec,
    run: ReferenceBatch | None,
    metadata: Mapping[str, str],
) -> dict[str, Any]:
    values = run.outputs if run else {}
    if metric.type == "detection":
        return shown_by_detector(metric, signature.outputs, output, run, metadata)
    found: dict[str, Any] = {}
    if metric.type in ("classification", "segmentation", "tokens") and _is_probability(output, values):
        found["threshold"] = 0.5
    if metric.type == "segmentation" and run and _has_classes_last(output, run.inputs):
        found["class_axis"] = -1
    return found


def with_void(metric: PlannedMetric, given: Iterable[Array | None]) -> PlannedMetric:
    """255 is white in a black and white mask. Beside a 1 it is the void, also in masks that have no 1."""
    labels = [each for each in given if each is not None]
    is_open = metric.spec.type == "segmentation" and metric.spec.ignore is None
    if (
        is_open
        and any((each == 1).any() for each in labels)
        and all((each[each != 255] <= 1).all() for each in labels if each.dtype.kind in "iuf")
    ):
        return metric.replace(found=metric.found | {"ignore": 255})
    return metric


def _is_probability(output: OutputSpec, values: Arrays) -> bool:
    rows = values.get(output.name)
    if rows is None or rows.dtype.kind != "f" or output.last_op in _LINEAR_OPS:
        return output.last_op == "Sigmoid"
    return not ((rows < -0.25) | (rows > 1.25)).any()  # A cubic Resize overshoots.


def _has_classes_last(output: OutputSpec, inputs: Arrays) -> bool:
    """The two axes that are in the picture's proportion are its height and width."""
    if (size := picture_size(inputs.values())) is None or len(output.shape or ()) != 4:
        return False
    last, first = (
        math.isclose(output.size(axis) * size[0], output.size(axis + 1) * size[1], rel_tol=0.1)
        for axis in (1, 2)
    )
    return (
        last
        if last != first
        else any(is_channels_last(each.shape) for each in inputs.values() if each.ndim == 4)
    )
