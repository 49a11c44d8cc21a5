"""The planning checks alone, for `calibrant check`."""

import tempfile
from pathlib import Path
from typing import Any

from calibrant.errors import CalibrantError, SpecError
from calibrant.record import Problem, Record
from calibrant.sources.reader import Sources
from calibrant.spec import JobSpec, uris
from calibrant.spec.engines import request_engines
from calibrant.spec.outlook import foresee, without_data
from calibrant.store import open_store
from calibrant.system.settings import Settings
from calibrant_workers.graph.rewrites.opset import opset_of
from calibrant_workers.graph.support import Refusal
from calibrant_workers.graph.tensors import random_nodes
from calibrant_workers.planning.examining import examine
from calibrant_workers.planning.requirements import require_data
from calibrant_workers.planning.source_model import open_model
from calibrant_workers.planning.survey import Survey, runtimes, survey_model
from calibrant_workers.planning.tasks import as_flag, certain_tasks
from calibrant_workers.quantization.fp16 import fp32_products
from calibrant_workers.signature import OutputSpec, TensorSpec
from calibrant_workers.wording import listing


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
    suggested_metric: dict[str, Any] | None
    warnings: list[Problem]
    error: Problem | None


def check(spec: JobSpec, settings: Settings) -> CheckResult:
    if spec.model.startswith(uris.JOB):
        raise SpecError(
            "invalid_arguments", "check takes an ONNX file; an earlier job's model was checked then"
        )
    error = None
    with tempfile.TemporaryDirectory(prefix="calibrant-check-") as folder:
        sources = Sources(open_store(settings.store_url or folder), settings)
        with open_model(sources, spec.model, spec.model_files, Path(folder)) as source:
            survey = survey_model(source, spec)
            try:
                examine(survey, source, spec, sources, settings, Path(folder), keep=str)
                _require_builds(survey, spec, settings)
            except CalibrantError as fault:
                error = fault.problem
    used = runtimes(spec, settings.default_runtime)
    notes = [survey.cache.summary] if survey.cache else []
    if random := random_nodes(survey.model):
        notes.append(f"these nodes are random, and are given fixed numbers for measuring: {listing(random)}")
    tasks = [] if spec.quality.metrics else certain_tasks(survey.signature, survey.model.metadata_props)
    suggested = tasks[0].model_copy(update={"output": None}) if tasks else None
    if suggested:
        notes.append(f"To gate on the task's own metric, add {as_flag(suggested)}")
    layers = [] if survey.already_quantized else survey.placement.layers
    return CheckResult(
        ok=error is None and not any(refusal.runtime in (None, *used) for refusal in survey.refusals),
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
        suggested_metric=suggested and suggested.model_dump(exclude_defaults=True),
        warnings=survey.warnings,
        error=error,
    )


def _require_builds(survey: Survey, spec: JobSpec, settings: Settings) -> None:
    """A job lets such a target fail alone, at its end."""
    for problem in foresee(spec, settings.default_runtime):
        if problem.code == "unsupported_target":
            raise CalibrantError(problem.code, problem.message)
        survey.warnings.append(problem)
    if spec.named_precisions & {"int8", "fp8"}:
        require_data(survey, spec)
    elif spec.targets and not survey.already_quantized:  # A model can be checked before there is data.
        survey.warnings += without_data(spec)
    for request in request_engines(spec, settings.default_runtime):
        is_turing = (request.runtime, request.capability) == ("tensorrt-rtx", 75)
        if is_turing and request.precision == "fp32" and (products := fp32_products(survey.model)):
            raise CalibrantError(
                "fp32_product_unsupported",
                f"{request.gpu}: TensorRT-RTX refuses FP32 matrix products for sm75, such as "
                f"{listing(products, 3)}; use classic TensorRT (runtime: tensorrt) or another precision",
            )
