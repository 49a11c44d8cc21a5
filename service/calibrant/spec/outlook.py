"""What a spec and the fleet already show will go wrong, so that it is said before any work is done."""

from collections.abc import Collection

from calibrant.errors import SpecError
from calibrant.hardware.targets import Runtime, incompatibility
from calibrant.record import Problem
from calibrant.spec import uris
from calibrant.spec.engines import request_engines
from calibrant.spec.job import JobSpec
from calibrant.spec.metrics import unknown_metric

_TRITON = "Triton loads only engines built with runtime: tensorrt"


def foresee(spec: JobSpec, default_runtime: Runtime) -> list[Problem]:
    """Refuse a job that can give none of its engines, or an export with none. Warn where others are left."""
    requests = request_engines(spec, default_runtime)
    reasons = [incompatibility(each.runtime, each.capability, each.version) for each in requests]
    faults = [f"{each.gpu}: {reason}" for each, reason in zip(requests, reasons, strict=True) if reason]
    if faults and all(reasons):
        raise SpecError("unsupported_target", "; ".join(faults))
    warnings = [Problem(code="unsupported_target", message=f"no engine for {fault}") for fault in faults]
    if "triton" in spec.exports:
        runtimes = {each.runtime for each, reason in zip(requests, reasons, strict=True) if not reason}
        if "tensorrt" not in runtimes and spec.keep_engines is None:
            raise SpecError("unsupported_export", f"exports: {_TRITON}; give such a target, or leave it out")
        if "tensorrt-rtx" in runtimes:
            message = f"the Triton repository will leave out the TensorRT-RTX engines: {_TRITON}"
            warnings.append(Problem(code="export_skipped", message=message))
    return warnings


def without_data(spec: JobSpec) -> list[Problem]:
    """Only the model can tell whether it needs none."""
    if spec.data or spec.calib or spec.model.startswith(uris.JOB) or not spec.asks_for_quantization:
        return []
    message = (
        "with no calibration data, the job will fail unless the model has its own Q/DQ; "
        "give data, or precision fp16"
    )
    return [Problem(code="no_data", message=message)]


def plugin_metrics(spec: JobSpec, installed: Collection[str] | None) -> list[Problem]:
    """`installed` is what the live workers have, or None if they do not say."""
    lacking = [
        each.type for each in spec.quality.metrics if each.is_plugin and each.type not in (installed or ())
    ]
    if lacking and installed is not None:
        raise SpecError("unknown_metric", f"quality.metrics: {unknown_metric(lacking[0], installed)}")
    doubt = 'metric "{}" is not built in, and no live worker is known to have it as a plug-in'
    return [Problem(code="unknown_metric", message=doubt.format(kind)) for kind in lacking]
