"""Which of a survey's findings end a job, and which only warn."""

from calibrant.errors import CalibrantError
from calibrant.hardware.targets import QUANTIZED, Runtime
from calibrant.manifest import QualityReport
from calibrant.record import Problem
from calibrant.spec import JobSpec
from calibrant_workers.evaluation.gate import NO_SAMPLES, judge
from calibrant_workers.graph.support import Refusal
from calibrant_workers.planning.survey import Survey, runtimes
from calibrant_workers.wording import listing


def refusals_for(survey: Survey, spec: JobSpec, default_runtime: Runtime) -> list[Refusal]:
    return [each for each in survey.refusals if each.runtime in (None, *runtimes(spec, default_runtime))]


def require_operators(survey: Survey, spec: JobSpec, default_runtime: Runtime) -> None:
    """A job goes on despite a refusal if it has no targets, or one whose runtime may take the model."""
    used = runtimes(spec, default_runtime)
    fatal = [
        refusal
        for refusal in refusals_for(survey, spec, default_runtime)
        if (refusal.runtime is None or len(used) == 1)
        # What classic TensorRT takes depends on its version.
        and (refusal.is_quantization or (spec.targets and refusal.runtime != "tensorrt"))
    ]
    if fatal:
        raise CalibrantError("unsupported_model", describe(fatal))


def asks_rtx(spec: JobSpec, default_runtime: Runtime) -> bool:
    """Not for a plugin or a version that only the builder's worker may have."""
    own = [(each.runtime, each.version) for each in spec.targets] or [(None, None)]
    return not spec.builder.plugins and any(
        (runtime or spec.runtime or default_runtime) == "tensorrt-rtx" and not version
        for runtime, version in own
    )


def require_data(survey: Survey, spec: JobSpec) -> None:
    if spec.data or survey.cache:
        return
    if spec.asks_for_quantization and not survey.already_quantized:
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
    if not spec.required_precisions & QUANTIZED or survey.already_quantized or survey.placement.layers:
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


def describe(refusals: list[Refusal]) -> str:
    more = f" ({len(refusals) - 1} more; `calibrant check` lists them)" if len(refusals) > 1 else ""
    return f"{refusals[0]}{more}"
