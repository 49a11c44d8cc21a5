"""Turning a target's contenders into its one engine, with an account of what it is made of."""

from typing import Any

from calibrant.artifacts.figures import speed_words
from calibrant.errors import CalibrantError, TransientError
from calibrant.hardware.targets import Precision, candidates
from calibrant.manifest import Engine
from calibrant.record import Problem, Record, StoredFile
from calibrant.spec.engines import EngineRequest
from calibrant_workers.engines import kernels
from calibrant_workers.engines.advice import advice
from calibrant_workers.graph.files import load_model
from calibrant_workers.pipeline.contenders import Contender, Site
from calibrant_workers.pipeline.execution import execute, verification_warnings
from calibrant_workers.pipeline.state import FlowState
from calibrant_workers.quantization.baseline import quantized_layers
from calibrant_workers.wording import listing

_LEAST_GAIN = 1.02  # Neither a timing nor an estimate can tell a smaller one from none.


class BuildResult(Record):
    engine: Engine
    files: dict[str, StoredFile] = {}  # By the path they are published under.
    warnings: list[Problem] = []


def ruled_out(request: EngineRequest, state: FlowState) -> dict[Precision, str | None]:
    """For each candidate, why it cannot be built, or None."""
    found: dict[Precision, str | None] = {}
    for precision in candidates(request.precision, request.capability):
        if precision not in state.graphs:
            found[precision] = state.plan.not_tried[precision]
        else:
            found[precision] = (
                "it is below the quality gate" if state.graphs[precision].quality.passed is False else None
            )
    return found


def fastest_engine(site: Site) -> BuildResult:
    """Try the candidates, the fastest first, until one gives an engine."""
    reasons, contenders = ruled_out(site.request, site.state), {}
    speeds, failure = {}, None
    for precision in [each for each, reason in reasons.items() if not reason]:
        try:
            contender = site.contender(precision)
            speeds[precision] = contender.speedup["value"] or 0
            contenders[precision] = contender
        except CalibrantError as error:
            failure = _failed(site, precision, error)
            reasons[precision] = error.message

    def rank(precision: Precision) -> tuple[float, bool]:
        return (_LEAST_GAIN - 1e-6 if precision == "fp16" else speeds[precision]), precision == "int8"

    for precision in sorted(contenders, key=rank, reverse=True):
        try:
            result = _engine(site, precision, contenders[precision])
        except CalibrantError as error:
            result = _failed(site, precision, error)
        if result.engine.error is None:
            if site.request.precision != "auto":
                return result
            reason = f"{precision} is the fastest that passes the gate ({_each(reasons, contenders)})"
            return result.replace(
                engine=result.engine.replace(details=result.engine.details | {"reason": reason})
            )
        # The fastest one's fault says most.
        failure = failure if failure and failure.engine.precision in contenders else result
        reasons[precision] = result.engine.error.message
    assert failure is not None
    assert failure.engine.error is not None
    if site.request.precision != "auto":
        return failure
    message = f"no precision gives an engine ({_each(reasons, contenders)})"
    return BuildResult(engine=failure.engine.replace(error=failure.engine.error.replace(message=message)))


def _each(reasons: dict[Precision, str | None], contenders: dict[Precision, Contender]) -> str:
    return "; ".join(
        f"{precision}: {reason or speed_words(contenders[precision].speedup)}"
        for precision, reason in reasons.items()
        if reason or precision != "fp16"
    )


def _engine(site: Site, precision: Precision, contender: Contender) -> BuildResult:
    task, request, graph = site.task, site.request.replace(precision=precision), contender.graph
    assert graph is not None
    built, options = contender.built, task.spec.builder
    details: dict[str, Any] = request.engine().details | {
        "size": built.plan.nbytes,
        "graph": graph.model.name,
        "kernels": kernels.summary(contender.kernels),
        "speedup": contender.speedup,
    }
    shipped = kernels.summary(built.logged)
    if isinstance(shipped, dict) and isinstance(details["kernels"], dict):
        counts = {key: shipped[key] for key in ("products", "attention")}
        if not counts.items() <= details["kernels"].items():
            details["kernels_for_all_shapes"] = counts
    if graph.model != site.state.graphs[precision].model:
        details["quality"] = graph.quality.model_dump(mode="json")
    if options.hardware_compatibility and site.is_classic:
        details["hardware_compatibility"] = options.hardware_compatibility
    if site.is_sparse:
        details["sparse_weights"] = True
    if options.plugins:
        details["plugins"] = options.plugins
    warnings = [*advice(request), *built.warnings]
    if precision in kernels.EIGHT_BIT:
        warnings += _disappointments(site, request, contender, details)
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
    return BuildResult(engine=engine, files={str(engine.path): task.save(plan.name, plan)}, warnings=warnings)


def _disappointments(
    site: Site, request: EngineRequest, contender: Contender, details: dict[str, Any]
) -> list[Problem]:
    """Add the layers that lost their precision to `details`."""
    assert contender.graph is not None
    graph, name, warnings = contender.graph, request.precision.upper(), []
    layers = quantized_layers(
        load_model(site.task.fetch_model(site.state.graphs[graph.quality.precision].model))
    )
    account = contender.built.logged or contender.kernels
    in_float = {
        *graph.float_layers,
        *(kernels.not_quantized(layers, account) if account else ()),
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
