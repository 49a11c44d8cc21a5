"""The planning checks alone, for `calibrant check`."""

import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import onnx_ir as ir

from calibrant.errors import CalibrantError, SpecError
from calibrant.hardware.targets import QUANTIZED, Runtime
from calibrant.record import Problem, Record
from calibrant.sources.reader import Sources
from calibrant.spec import JobSpec, uris
from calibrant.spec.engines import EngineRequest, request_engines
from calibrant.spec.outlook import foresee, without_data
from calibrant.store import open_store
from calibrant.system.settings import Settings
from calibrant_workers.graph.branches import conditionals
from calibrant_workers.graph.rewrites.branch_layers import restore_branches
from calibrant_workers.graph.rewrites.opset import opset_of
from calibrant_workers.graph.rtx import Rtx, doubtful_ifs, start_rtx
from calibrant_workers.graph.support import Refusal
from calibrant_workers.graph.tensors import is_op, random_nodes
from calibrant_workers.planning.examining import examine
from calibrant_workers.planning.parts import Part, open_parts
from calibrant_workers.planning.requirements import asks_rtx, describe, refusals_for, require_data
from calibrant_workers.planning.survey import Survey, runtimes
from calibrant_workers.planning.tasks import as_flag, certain_tasks
from calibrant_workers.quantization.fp16 import fp32_products, is_fp16, products_in
from calibrant_workers.signature import OutputSpec, TensorSpec
from calibrant_workers.wording import listing, naming


class QuantizedLayer(Record):
    node: str
    op: str
    input: str


class CheckResult(Record):
    ok: bool
    opset: int
    converted_opset: int
    inputs: list[TensorSpec]
    outputs: list[OutputSpec]
    already_quantized: bool
    quantized: list[QuantizedLayer]
    float_layers: dict[str, str]  # The reason, by node name.
    refused: list[Refusal]
    shards: int
    notes: list[str]
    unknown: list[str]  # What only a job can show.
    suggested_metric: dict[str, Any] | None
    warnings: list[Problem]
    error: Problem | None


def check(spec: JobSpec, settings: Settings) -> CheckResult:
    if spec.model.startswith(uris.JOB):
        raise SpecError(
            "invalid_arguments", "check takes an ONNX file; an earlier job's model was checked then"
        )
    with tempfile.TemporaryDirectory(prefix="calibrant-check-") as folder:
        sources, scratch = Sources(open_store(settings.store_url or folder), settings), Path(folder)
        with (
            start_rtx(scratch) if asks_rtx(spec, settings.default_runtime) else nullcontext() as rtx,
            open_parts(spec, sources, settings, scratch, expects_data=True) as parts,
        ):
            results = {str(part.name): _check_part(part, sources, settings, scratch, rtx) for part in parts}
    return _joined(results) if len(results) > 1 else results.popitem()[1]


def _joined(results: dict[str, CheckResult]) -> CheckResult:
    """Tensors and nodes are named PART/NAME."""
    first, parts = next(iter(results.values())), results.items()

    def named(field: str, key: str) -> list[Any]:
        entries = ((part, each) for part, result in parts for each in getattr(result, field))
        return [each.replace(**{key: f"{part}/{getattr(each, key)}"}) for part, each in entries]

    return first.replace(
        ok=all(each.ok for _, each in parts),
        inputs=named("inputs", "name"),
        outputs=named("outputs", "name"),
        quantized=named("quantized", "node"),
        refused=named("refused", "node"),
        float_layers={
            f"{part}/{name}": why for part, each in parts for name, why in each.float_layers.items()
        },
        notes=[f"Parts: {', '.join(results)}."],
        suggested_metric=None,
        unknown=list(dict.fromkeys(text for _, each in parts for text in each.unknown)),
        warnings=list(dict.fromkeys(warning for _, each in parts for warning in each.warnings)),
        error=next((each.error for _, each in parts if each.error), None),
    )


def _check_part(
    part: Part, sources: Sources, settings: Settings, scratch: Path, rtx: Rtx | None
) -> CheckResult:
    survey, spec, error, runtime = part.survey, part.spec, None, settings.default_runtime
    try:
        with naming(part.name):
            examine(part, sources, settings, scratch, str, rtx)
            _require_builds(survey, spec, settings)
    except CalibrantError as fault:
        error = fault.problem
    notes = [survey.cache.summary] if survey.cache else []
    if random := random_nodes(survey.model):
        notes.append(f"these nodes are random, and are given fixed numbers for measuring: {listing(random)}")
    has_metric = spec.quality.metrics or survey.label_files or survey.generation  # A dataset brings one.
    tasks = [] if has_metric else certain_tasks(survey.signature, survey.model.metadata_props)
    suggested = tasks[0].model_copy(update={"output": None}) if tasks else None
    if suggested:
        notes.append(f"To gate on the task's own metric, add {as_flag(suggested)}")
    layers = [] if survey.already_quantized else survey.placement.layers
    return CheckResult(
        ok=error is None,
        opset=survey.source_opset,
        converted_opset=opset_of(survey.model),
        inputs=survey.inputs,
        outputs=survey.outputs,
        already_quantized=survey.already_quantized,
        quantized=[QuantizedLayer(node=layer.name, op=layer.op, input=layer.input) for layer in layers],
        float_layers={} if survey.already_quantized else survey.placement.float_layers,
        refused=survey.refusals,
        shards=len(survey.data.shards) + len(survey.eval_data.shards),
        notes=notes,
        unknown=[] if error else _unknown(survey, spec, runtime),
        suggested_metric=suggested and suggested.model_dump(exclude_defaults=True),
        warnings=[each for each in survey.warnings if each != error],
        error=error,
    )


def _unknown(survey: Survey, spec: JobSpec, runtime: Runtime) -> list[str]:
    unknown = []
    if not (spec.data or spec.eval_data):
        unknown.append("whether the model runs on your samples, and takes their shapes: give --data")
        if conditionals(survey.model) and not survey.already_quantized:
            unknown.append("which branches your samples take; the layers of any other stay in float")
    used = runtimes(spec, runtime)
    if "tensorrt-rtx" in used and not survey.was_parsed:
        unknown.append("whether TensorRT-RTX reads the model, since it could not be asked here")
    elif "tensorrt-rtx" in used and not (spec.data or spec.eval_data or spec.profiles):
        restore_branches(model := survey.model.clone())
        if names := [node.name or "" for node, _ in doubtful_ifs(model)]:
            unknown.append(f"whether TensorRT-RTX builds the If {listing(names, 2)} for a range of shapes")
    if "tensorrt" in used:
        unknown.append("whether classic TensorRT reads the model, since its parser needs the GPU")
    return unknown


def _require_builds(survey: Survey, spec: JobSpec, settings: Settings) -> None:
    """A job lets such a target fail alone, at its end."""
    if refusals := refusals_for(survey, spec, settings.default_runtime):
        raise CalibrantError("unsupported_model", describe(refusals))
    for problem in foresee(spec, settings.default_runtime):
        if problem.code == "unsupported_target":
            raise CalibrantError(problem.code, problem.message)
        survey.warnings.append(problem)
    if spec.named_precisions & QUANTIZED:
        require_data(survey, spec)
    elif spec.targets and not survey.already_quantized:  # A model can be checked before there is data.
        survey.warnings += without_data(spec)
    for request in request_engines(spec, settings.default_runtime):
        if (request.runtime, request.capability) == ("tensorrt-rtx", 75):
            _require_half_products(survey, request)
        if request.runtime == "tensorrt-rtx" and (request.precision == "fp32" or is_fp16(survey.model)):
            _require_half_attention(survey, request)


def _require_half_attention(survey: Survey, request: EngineRequest) -> None:
    """For a graph that keeps its own types."""
    nodes = (node for node in survey.model.graph.all_nodes() if is_op(node, "Attention"))
    if names := [node.name or "" for node in nodes if node.outputs[0].dtype == ir.DataType.FLOAT]:
        remedy = "choose another precision" if request.precision == "fp32" else "export all of it in one type"
        raise CalibrantError(
            "unsupported_model",
            f"{request.gpu}: TensorRT-RTX has no Attention in FP32, such as {listing(names, 3)}; "
            f"export the model at an opset below 23, or {remedy}",
        )


def _require_half_products(survey: Survey, request: EngineRequest) -> None:
    model, quantized = survey.model, {each.name for each in survey.placement.layers}
    # The parser reads float64 as FP32, and no precision turns it into FP16.
    products, remedy = products_in(model, ir.DataType.DOUBLE), "export the model in float32"
    if request.precision == "fp32" and not products:
        products, remedy = fp32_products(model), "choose another precision"
    elif is_fp16(model) and not survey.already_quantized:  # It keeps its own types.
        products += [n for n in fp32_products(model) if request.precision == "fp16" or n not in quantized]
    if products:
        raise CalibrantError(
            "fp32_product_unsupported",
            f"{request.gpu}: TensorRT-RTX refuses FP32 and float64 matrix products for sm75, such as "
            f"{listing(products, 3)}; use classic TensorRT (runtime: tensorrt), or {remedy}",
        )
