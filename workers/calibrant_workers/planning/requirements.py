"""Which of a survey's profile end a job, and which only warn."""

from calibrant.errors import CalibrantError
from calibrant.hardware.targets import Runtime
from calibrant.manifest import QualityReport
from calibrant.record import Problem
from calibrant.spec import JobSpec
from calibrant_workers.evaluation.gate import NO_SAMPLES, judge
from calibrant_workers.graph.support import Refusal
from calibrant_workers.planning.survey import Survey, runtimes
from calibrant_workers.wording import listing


def judge_operators(survey: Survey, spec: JobSpec, default_runtime: Runtime) -> None:
    """A job with no targets goes on despite an operator that TensorRT lacks: other runtimes may have it."""
    used = runtimes(spec, default_runtime)
    relevant = [refusal for refusal in survey.refusals if refusal.runtime in (None, *used)]
    fatal = [
        refusal
        for refusal in relevant
        if (refusal.runtime is None and spec.targets)
        or (refusal.is_quantization and (refusal.runtime is None or len(used) == 1))
    ]
    if fatal:
        raise CalibrantError("unsupported_model", _describe(fatal))
    if relevant:
        survey.warnings.append(Problem(code="unsupported_model", message=_describe(relevant)))


def require_data(survey: Survey, spec: JobSpec) -> None:
    if spec.data or survey.cache:
        return
    if spec.asks_for_eight_bits and not survey.already_quantized:
        raise CalibrantError(
            "no_data",
            "there is no calibration data: give `data` with samples of the model's inputs, `calib` with a "
            "TensorRT calibration cache, or a precision that needs neither, such as fp16",
        )
    if spec.exports_ranges:
        raise CalibrantError("no_data", "exporting ranges needs calibration data; give `data`")


def require_samples(spec: JobSpec) -> None:
    if not (spec.data or spec.eval_data):
        judge(QualityReport(precision=spec.main_precision, measured=False, reason=NO_SAMPLES), spec.quality)


def require_layers(survey: Survey, spec: JobSpec) -> None:
    if not spec.required_precisions & {"int8", "fp8"} or survey.already_quantized or survey.placement.layers:
        return
    kept = [f'"{name}": {reason}' for name, reason in survey.placement.float_layers.items()]
    cause = "; ".join(kept[:3]) or "the model has no convolution or matrix product with weights"
    raise CalibrantError("nothing_to_quantize", f"no layer can be quantized ({cause}); use precision fp16")


def warn_of_idle_options(survey: Survey, spec: JobSpec) -> None:
    exempt = [each.gpu for each in spec.targets if (each.precision or spec.precision) in ("fp16", "fp32")]
    if spec.quality.min_speedup and (exempt or not spec.targets):
        cause = f"{listing(exempt)}, which the job asks for in float" if exempt else "a job with no target"
        survey.warnings.append(
            Problem(code="option_ignored", message=f"min_speedup does not apply to {cause}")
        )


def _describe(refusals: list[Refusal]) -> str:
    more = f" ({len(refusals) - 1} more; `calibrant check` lists them)" if len(refusals) > 1 else ""
    return f"{refusals[0]}{more}"
