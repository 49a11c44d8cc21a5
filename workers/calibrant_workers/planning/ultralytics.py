"""What an export of Ultralytics' and a dataset in its layout say, where the spec does not."""

import ast
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from calibrant.record import Problem
from calibrant.spec import JobSpec
from calibrant.spec.data import Preprocess
from calibrant.spec.metrics import Metric
from calibrant_workers.evaluation.metrics.layouts import is_rt_detr
from calibrant_workers.signature import TensorSpec

BOX_TASKS = ("detect", "segment", "pose")


def with_box_labels(spec: JobSpec, dataset: str, metadata: Mapping[str, str]) -> JobSpec:
    """They go to a detection metric that has none. A job with no metric gets one, under the default limit."""
    metrics = spec.quality.metrics or [Metric(type="detection")] * (
        metadata.get("task", "detect") in BOX_TASKS
    )
    labelled = [
        each.model_copy(update={"labels": dataset})
        if each.type == "detection" and not (each.labels or each.label_key or each.against == "float")
        else each
        for each in metrics
    ]
    return spec.model_copy(update={"quality": spec.quality.model_copy(update={"metrics": labelled})})


def own_preprocess(
    metadata: Mapping[str, str], inputs: list[TensorSpec], *, has_dataset: bool
) -> Preprocess | None:
    """As its predictor prepares a picture. Its `size` counts only where the model's input has none."""
    if not (has_dataset or metadata.keys() >= {"stride", "names"}):
        return None
    steps: dict[str, Any] = {"resize": "letterbox", "antialias": False}
    if metadata.get("task") == "classify":
        steps = {"resize": "crop"}
    elif is_rt_detr(metadata):
        steps["resize"] = "stretch"
    if any(len(each.length_axes) > 1 for each in inputs):
        steps["size"] = _value(metadata, "imgsz") or 640
    with suppress(ValueError):
        return Preprocess(**steps)
    return None


def overridden(own: Preprocess | None, given: Preprocess | None) -> list[Problem]:
    """A stored spec repeats its defaults, so it does not show whether stretching was asked for."""
    if not own or not given or given.config or given.resize != "stretch" or own.resize == "stretch":
        return []
    message = (
        f"pictures are stretched, since `preprocess` replaces Ultralytics' {own.resize}; "
        f"add `resize: {own.resize}` if the model was trained so"
    )
    return [Problem(code="option_ignored", message=message)]


def _value(metadata: Mapping[str, str], key: str) -> Any:
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(metadata.get(key, ""))
    return None
