"""Turning a target's contenders into its one engine, with an account of what it is made of."""

import math
from typing import Any

from calibrant.artifacts.figures import speed_words
from calibrant.errors import CalibrantError, TransientError
from calibrant.hardware.targets import QUANTIZED, Precision
from calibrant.manifest import Engine
from calibrant.record import Problem, Record, StoredFile
from calibrant.spec import JobSpec
from calibrant.spec.engines import EngineRequest
from calibrant_workers.engines import kernels
from calibrant_workers.engines.advice import advice
from calibrant_workers.graph.files import load_model
from calibrant_workers.pipeline.contenders import Contender, Site
from calibrant_workers.pipeline.execution import execute, verification_warnings
from calibrant_workers.pipeline.state import FlowState
from calibrant_workers.quantization.baseline import quantized_layers
from calibrant_workers.quantization.grids import FORMATS
from calibrant_workers.wording import listing

_LEAST_GAIN = 1.02  # Neither a timing nor an estimate can tell a smaller one from none.
_LEAST_SHARE = 0.1  # Of an engine's multiply-adds, for it to be called by a quantized precision.


class BuildResult(Record):
    engine: Engine
    files: dict[str, StoredFile] = {}  # By the path they are published under.
    warnings: list[Problem] = []
    instead: list[EngineRequest] = []  # Nothing was built, and these are to be.


def ruled_out(spec: JobSpec, state: FlowState, request: EngineRequest) -> dict[Precision, str | None]:
    """For each candidate, why it cannot be built, or None."""
    found: dict[Precision, str | None] = {}
    for precision in request.candidates:
        if precision in state.plan.not_tried or precision not in state.graphs:
            found[precision] = state.plan.not_tried.get(precision, "it was not tried")
        else:
            found[precision] = (
                "it is below the quality gate" if state.graphs[precision].quality.passed is False else None
            )
    if request.is_default and found["int8"] and not (spec.yields_to_fp16 or "int8" in state.plan.not_tried):
        del found["fp16"]
    return found


def fastest_engine(site: Site) -> BuildResult:
    """Try the candidates, the best first, until one gives an engine."""
    request, spec = site.request, site.task.spec
    reasons = ruled_out(spec, site.state, request)
    contenders: dict[Precision, Contender] = {}
    merits: dict[Precision, float] = {}
    failures: dict[Precision, BuildResult] = {}
    for precision in [each for each, reason in reasons.items() if not reason]:
        try:
            contender = site.contender(precision)
            merits[precision] = _merit(request, precision, contender)
            contenders[precision] = contender
        except CalibrantError as error:
            failures[precision], reasons[precision] = _failed(site, precision, error), error.message

    ranked = sorted(contenders, key=lambda each: (merits[each], each == "int8"), reverse=True)
    for precision in ranked:
        try:
            result = _engine(site, precision, contenders[precision])
        except CalibrantError as error:
            result = _failed(site, precision, error)
        if (problem := result.engine.error) is None:
            return _with_reason(result, request, precision, _each(reasons, contenders))
        failures[precision], reasons[precision] = result, problem.message
        if request.is_default and problem.code == "quality_gate" and not spec.yields_to_fp16:
            break
    # The fault of the one that was asked for, or else of the fastest, says most.
    failure = next(failures[each] for each in (request.precision, *ranked, *reasons) if each in failures)
    if request.precision != "auto":
        return failure
    assert failure.engine.error is not None
    message = f"no precision gives an engine ({_each(reasons, contenders)})"
    return BuildResult(engine=failure.engine.replace(error=failure.engine.error.replace(message=message)))


def _merit(request: EngineRequest, precision: Precision, contender: Contender) -> float:
    """Its speed-up, so far as that decides. Without a precision given, an estimate does not."""
    if precision == "fp16":
        return _LEAST_GAIN - 1e-6
    if _barely_quantized(precision, contender):
        return -1
    if request.is_default and contender.speedup["basis"] != "measured":
        return math.inf
    return float(contender.speedup["value"] or 0)


def _barely_quantized(precision: Precision, contender: Contender) -> str | None:
    share = contender.quantized_share if precision in QUANTIZED else None
    if share is None or share >= _LEAST_SHARE:
        return None
    bits = FORMATS[precision].weights.dtype.bitwidth
    return f"only {math.floor(share * 100)}% of the engine's multiply-adds are in {bits} bits"


def _with_reason(result: BuildResult, request: EngineRequest, precision: Precision, each: str) -> BuildResult:
    if result.engine.precision != precision:
        reason = f"it is built from the {precision} graph, for want of a good fp16 one ({each})"
    elif request.precision == "auto":
        reason = f"{precision} is the fastest that passes the gate ({each})"
    elif precision != request.precision:
        reason = f"{precision} is the better choice ({each})"
    else:
        return result
    return result.replace(engine=result.engine.replace(details=result.engine.details | {"reason": reason}))


def _each(reasons: dict[Precision, str | None], contenders: dict[Precision, Contender]) -> str:
    def words(precision: Precision) -> str:
        contender = contenders[precision]
        return _barely_quantized(precision, contender) or speed_words(contender.speedup)

    return "; ".join(
        f"{precision}: {reason or words(precision)}"
        for precision, reason in reasons.items()
        if reason or precision != "fp16"
    )


def _engine(site: Site, precision: Precision, contender: Contender) -> BuildResult:
    shortfall = _barely_quantized(precision, contender)
    is_named = site.request.precision == precision and not site.request.is_default
    called = "fp16" if shortfall and not is_named else precision
    task, request, graph = site.task, site.request.replace(precision=called), contender.graph
    assert graph is not None
    built, options = contender.built, site.options
    details: dict[str, Any] = request.engine().details | {
        "size": built.plan.nbytes,
        "graph": graph.model.name,
        "kernels": kernels.summary(contender.kernels),
        "speedup": contender.speedup,
    }
    shipped = kernels.summary(contender.logged)
    if isinstance(shipped, dict) and isinstance(details["kernels"], dict):
        counts = {key: shipped[key] for key in ("products", "attention")}
        if not counts.items() <= details["kernels"].items():
            details["kernels_for_all_shapes"] = counts
    if graph.model != site.state.graphs[precision].model or called != precision:
        details["quality"] = graph.quality.model_dump(mode="json")
    if options.hardware_compatibility and site.is_classic:
        details["hardware_compatibility"] = options.hardware_compatibility
    if site.is_sparse:
        details["sparse_weights"] = True
    if options.plugins:
        details["plugins"] = options.plugins
    warnings = [*advice(request), *built.warnings]
    interface = *site.state.plan.inputs, *site.state.plan.outputs
    if built.lowered and (narrowed := [each.name for each in interface if each.dtype == "int64"]):
        details["int32_tensors"] = narrowed
        message = f"TensorRT 8.6 has no int64, so its engines have {listing(narrowed)} as int32"
        warnings.append(Problem(code="int64_narrowed", message=message))
    if precision in QUANTIZED:
        warnings += _disappointments(site, request, contender, details)
    if shortfall and is_named:
        causes = "".join(f": {each.message}" for each in warnings if each.code == "not_quantized_in_engine")
        message = f"{shortfall}{causes}. Leave the precision out, or give fp16"
        refused = request.failed(Problem(code="not_quantized_in_engine", message=message))
        return BuildResult(engine=refused.replace(details=details))
    error = _too_slow(site, precision, contender)
    if obstacle := site.not_executed_because:
        details["not_executed_because"] = obstacle
    else:
        verification = execute(task, site.state, site.library, built.plan, site.profiles, precision)
        details["execution"] = verification.model_dump()
        warnings += verification_warnings(request, verification)
        if verification.misses:
            message = (
                f"the engine ran on the GPU and missed the quality gate: {'; '.join(verification.misses)}"
            )
            error = Problem(code="quality_gate", message=message)
    engine = (request.failed(error) if error else request.engine()).replace(
        executed=not obstacle, details=details
    )
    if error:
        return BuildResult(engine=engine)
    plan = task.scratch / "model.plan"
    plan.write_bytes(built.plan)
    files = {str(engine.path): task.save(plan.name, plan)}
    if built.lowered:
        folder, lowered = f"engines/{request.folder}", task.save_model(built.lowered)
        files |= {f"{folder}/{name}": file for name, file in lowered.files.items()}
        engine = engine.replace(details=details | {"lowered_graph": f"{folder}/{lowered.name}"})
    return BuildResult(engine=engine, files=files, warnings=warnings)


def _disappointments(
    site: Site, request: EngineRequest, contender: Contender, details: dict[str, Any]
) -> list[Problem]:
    """Add the layers that lost their precision to `details`."""
    assert contender.graph is not None
    graph, warnings = contender.graph, []
    name = graph.quality.precision.upper()
    layers = quantized_layers(
        load_model(site.task.fetch_model(site.state.graphs[graph.quality.precision].model))
    )
    account = contender.logged or contender.kernels
    in_float = {
        *graph.float_layers,
        *(kernels.not_quantized(layers, account, graph.quality.precision) if account else ()),
    }
    if lost := [layer for layer in layers if layer in in_float]:
        details["not_quantized"] = lost
        causes = dict.fromkeys(
            graph.float_layers.get(each, f"the builder chose no {name} kernel") for each in lost
        )
        message = (
            f"the engine for {request.gpu} runs {len(lost)} of the {len(layers)} {name} layers in float "
            f"({listing(lost, 2)}): {'; '.join(causes)}"
        )
        warnings.append(Problem(code="not_quantized_in_engine", message=message))
    if (value := contender.speedup["value"]) and value < _LEAST_GAIN:
        remedy = "precision auto takes the faster"
        if "from_job" in site.state.plan.provenance:
            remedy = f"calibrate again from the ONNX file with this target, where {remedy}"
        message = (
            f"the {name} engine for {request.gpu} is no faster than an FP16 one: "
            f"{speed_words(contender.speedup)}; {remedy}"
        )
        warnings.append(Problem(code="slower_than_fp16", message=message))
    return warnings


def _too_slow(site: Site, precision: Precision, contender: Contender) -> Problem | None:
    least, value = site.task.spec.quality.min_speedup, contender.speedup["value"]
    if not least or site.request.precision in ("fp16", "fp32") or (value and value >= least):
        return None
    message = f"min_speedup is {least:g}, but the {precision} engine has {speed_words(contender.speedup)}"
    return Problem(code="too_slow" if value else "gate_uncheckable", message=message)


def _failed(site: Site, precision: Precision, error: CalibrantError) -> BuildResult:
    if isinstance(error, TransientError):
        raise error
    site.library.log.append(f"[ERROR] {error}")
    request, state = site.request.replace(precision=precision), site.state
    if "FP32 GEMM" not in error.message:
        return BuildResult(engine=request.failed(error.problem))
    products = state.graphs[precision].fp32_products
    instead = "another precision" if precision == "fp32" else "a model whose values fit FP16"
    if state.plan.already_quantized:
        instead = "the float model, whose products can be brought into FP16's range"
    message = (
        f"TensorRT-RTX refuses FP32 matrix products for sm75, and the {precision} graph has "
        f"{listing(products) or f'one ({error})'}; use classic TensorRT (runtime: tensorrt) or {instead}"
    )
    return BuildResult(engine=request.failed(Problem(code="fp32_product_unsupported", message=message)))
