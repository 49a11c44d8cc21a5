"""Which of an earlier job's graphs meet a new job's gate, by the figures in its manifest."""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from calibrant.errors import CalibrantError
from calibrant.hardware.targets import Precision
from calibrant.manifest import Manifest, QualityReport
from calibrant.spec.metrics import Metric
from calibrant_workers.evaluation.gate import judge
from calibrant_workers.evaluation.noise import is_categorical
from calibrant_workers.pipeline.task import Task

AGAIN = "calibrate again from the ONNX file, with this gate"


def passing(task: Task, earlier: Manifest) -> tuple[dict[Precision, QualityReport], dict[Precision, str]]:
    """A candidate that the earlier job lacks is passed over, as long as another is left."""
    spec, qualities, faults = task.spec, {}, {}
    wanted = spec.precisions | {*(() if spec.keep_engines is None else earlier.quality_by_precision)}
    for precision in sorted(wanted, key=lambda each: (each != spec.main_precision, each)):
        try:
            qualities[precision] = _quality(
                task, earlier, precision, earlier.quality_by_precision.get(precision)
            )
        except CalibrantError as error:
            if precision in spec.required_precisions:
                raise
            faults[precision] = error
    if not qualities:
        raise next(iter(faults.values()))
    return qualities, {precision: error.message for precision, error in faults.items()}


def passing_variants(task: Task, earlier: Manifest, precision: Precision) -> dict[str, dict[str, Any]]:
    """Those that meet the new job's gate too."""
    passing = {}
    for name, variant in earlier.provenance.get("forms", {}).get(precision, {}).items():
        with suppress(CalibrantError):
            _quality(task, earlier, precision, QualityReport.model_validate(variant["quality"]))
            passing[name] = variant
    return passing


def _quality(
    task: Task, earlier: Manifest, precision: Precision, quality: QualityReport | None
) -> QualityReport:
    """What failed its gate stays unbuilt, and the new job's gate holds too."""
    if quality is None:
        others = " or ".join(earlier.quality_by_precision)
        raise unusable(
            earlier,
            f"has no {precision} model"
            + (
                f"; set the precision to {others}"
                if others and precision in task.spec.required_precisions
                else ""
            ),
        )
    limits = task.spec.quality
    lead = f"the {precision} model of job {earlier.job}"
    if quality.passed is False:
        raise CalibrantError("quality_gate", f"{lead} missed its quality gate; calibrate again")
    known = earlier.provenance.get("outputs", [])
    indices = {
        each["name"] for each in known if is_categorical(np.empty(0, each["dtype"]))
    }  # Format 1 may not say.
    outputs = {name: each.replace(categorical=name in indices) for name, each in quality.outputs.items()}
    # The default does not overrule a lower limit that the earlier job chose.
    limits = (
        limits
        if limits.sets_sqnr or not quality.measured
        else limits.model_copy(update={"min_sqnr_db": -math.inf})
    )
    named = [
        metric.model_copy(update={"output": metric.output or known[0]["name"]}) for metric in limits.metrics
    ]
    if limits.gates_task and task.spec.label_key not in (None, earlier.provenance["spec"].get("label_key")):
        raise CalibrantError("gate_uncheckable", f"{lead} was not measured on this label_key; {AGAIN}")
    for metric in named:
        if metric.has_limit and not _measured_alike(earlier, quality, metric):
            raise CalibrantError(
                "gate_uncheckable", f"{lead} was not measured by this {metric.type} metric; {AGAIN}"
            )
    try:
        verdict = judge(quality.replace(outputs=outputs), limits.model_copy(update={"metrics": named}))
    except CalibrantError as error:
        raise CalibrantError(error.code, f"{lead} has no figure for this gate ({error}); {AGAIN}") from None
    if verdict.misses:
        raise CalibrantError("quality_gate", f"{lead} misses the gate: {'; '.join(verdict.misses)}")
    return quality


def _measured_alike(earlier: Manifest, quality: QualityReport, metric: Metric) -> bool:
    """Whether the earlier job has this metric's figure, with every option that is given here the same."""
    given = metric.model_dump(
        mode="json", exclude_unset=True, exclude_none=True, exclude={"output", "min", "max_drop", "against"}
    )
    measured = [
        Metric(type=metric.type).model_dump(mode="json") | own
        for own in earlier.provenance.get("metrics", [])
    ]
    return bool(quality.result_of(metric.type, metric.output)) and any(
        own["output"] == metric.output and given.items() <= own.items() for own in measured
    )


def unusable(earlier: Manifest, cause: str) -> CalibrantError:
    return CalibrantError("invalid_source", f"job {earlier.job} {cause}")
