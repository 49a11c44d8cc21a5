"""All that planning knows of a job, and the part of that which its model shows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from calibrant.hardware.targets import QUANTIZED, Precision, Runtime
from calibrant.record import Problem
from calibrant.sources.reader import SourceFile
from calibrant.spec import JobSpec
from calibrant.spec.data import Preprocess
from calibrant.spec.shapes import Profile
from calibrant_workers.evaluation.generation import Generation
from calibrant_workers.evaluation.metrics.base import Signature
from calibrant_workers.graph.blame import blaming_the_model
from calibrant_workers.graph.interface import input_specs, output_specs
from calibrant_workers.graph.memory import check_constants, memory_allowance, refusing_beyond
from calibrant_workers.graph.normalize import normalize
from calibrant_workers.graph.plugins import beyond_plugins, runnable_part
from calibrant_workers.graph.profiles import check_profiles
from calibrant_workers.graph.rewrites.bfloat16 import bfloat16_interface
from calibrant_workers.graph.rewrites.branch_layers import lift_layers
from calibrant_workers.graph.rewrites.compact_inputs import compact_inputs
from calibrant_workers.graph.rewrites.decided_branches import pinned_inputs
from calibrant_workers.graph.rewrites.opset import opset_of
from calibrant_workers.graph.support import Refusal, find_refusals, is_already_quantized
from calibrant_workers.graph.tensors import all_values
from calibrant_workers.graph.validity import check_loads
from calibrant_workers.planning.data import Data
from calibrant_workers.planning.imported_cache import ImportedCache
from calibrant_workers.planning.source_model import SourceModel
from calibrant_workers.quantization.layers import find_layers
from calibrant_workers.quantization.placement import Placement, place
from calibrant_workers.quantization.rewriter import name_of
from calibrant_workers.quantization.weight_only import place_int4, tied_layers
from calibrant_workers.raw.feeding import Feeder
from calibrant_workers.signature import OutputSpec, TensorSpec
from calibrant_workers.wording import listing

_FIRST_WITH_BFLOAT16 = 80
_MOST_METADATA = 1 << 17  # Characters of one entry.


@dataclass
class Survey:
    model: ir.Model  # Normalised.
    inputs: list[TensorSpec]
    outputs: list[OutputSpec]
    measured_outputs: list[OutputSpec] | None  # In their place, where the model is cut at a plugin.
    source_opset: int
    already_quantized: bool
    placement: Placement
    refusals: list[Refusal]
    allowance: int  # Of memory, for work on the graph.
    data: Data = field(default_factory=Data)
    eval_data: Data = field(default_factory=Data)
    preprocess: Preprocess | None = None  # With what its config says.
    cache: ImportedCache | None = None
    profiles: list[Profile] = field(default_factory=list)  # As far as the shards that were tried show them.
    was_parsed: bool = False  # TensorRT-RTX itself has been asked.
    label_files: dict[str, list[SourceFile]] = field(default_factory=dict)  # By a metric's `labels`.
    generation: Generation | None = None
    feeder: Callable[[], Feeder] | None = None  # With that, for each set of raw data.
    warnings: list[Problem] = field(default_factory=list)
    provenance: dict[str, Any] = field(default_factory=dict)

    @property
    def signature(self) -> Signature:
        return Signature.measured(self.inputs, self.measured_outputs or self.outputs, bool(self.generation))

    @property
    def shared_shards(self) -> list[str]:
        """Name the evaluation files that are calibration files too."""
        used = {file.sha256 or file.uri for file in self.data.files}
        return [file.name for file in self.eval_data.files if (file.sha256 or file.uri) in used]


def observes_all(spec: JobSpec) -> bool:
    return spec.observe == "all" or spec.exports_ranges


def quantizes(spec: JobSpec) -> bool:
    return bool(spec.precisions & {"int8", "fp8"})


def not_tried(survey: Survey, spec: JobSpec) -> dict[Precision, str]:
    """The candidates that this job cannot have, with the reason."""
    if survey.already_quantized:
        types = (
            set() if None in spec.named_precisions else {value.dtype for value in all_values(survey.model)}
        )
        own: Precision = (
            "int4" if ir.DataType.INT4 in types else "fp8" if ir.DataType.FLOAT8E4M3FN in types else "int8"
        )
        reasons = dict.fromkeys(spec.precisions - {own}, f"the model comes with its own Q/DQ, in {own}")
    elif not (spec.data or spec.calib):
        reasons = dict.fromkeys(spec.precisions - {"fp16"}, "there is no calibration data")
    else:
        unquantizable = set() if survey.placement.layers else spec.precisions - {"fp16"}
        reasons = dict.fromkeys(unquantizable, "no layer can be quantized")
    return {each: why for each, why in reasons.items() if each not in spec.required_precisions}


def runtimes(spec: JobSpec, default: Runtime) -> set[Runtime]:
    return {target.runtime or spec.runtime or default for target in spec.targets} or {spec.runtime or default}


def survey_model(source: SourceModel, spec: JobSpec, *, expects_data: bool = False) -> Survey:
    """With `expects_data`, layers are placed as they will be once the job has some."""
    model = source.load()
    source_opset = opset_of(model)
    allowance = memory_allowance(model, source.size)
    must_run = bool(spec.data or spec.eval_data)
    widens = widens_bfloat16(spec)
    widened = bfloat16_interface(model) if widens else []
    with refusing_beyond(allowance):
        with blaming_the_model(source.load):
            float_inputs = compact_inputs(model, spec.inputs)
            keeps_all = observes_all(spec) or bool(spec.calib)
            normalize(model, keep_activations=keeps_all, without_bfloat16=widens, profiles=spec.profiles)
            check_constants(model, allowance)
            unseen = beyond_plugins(model) if must_run else []
            part = runnable_part(model) if unseen else model
            check_loads(part if find_layers(part) else model, must_run=must_run)
        inputs, outputs, refusals = input_specs(model), output_specs(model), find_refusals(model)
        if (spec.data or expects_data) and spec.precisions & QUANTIZED and not (spec.calib or unseen):
            lift_layers(model)
    check_profiles(spec.profiles, inputs)
    if spec.precisions & QUANTIZED == {"int4"} and not (keeps_all or unseen):
        placement, _ = place_int4(model, spec.keep_float, dict(tied_layers(model)), {})
    else:
        behind = {
            name_of(each): "follows a plugin" for node in unseen for each in node.outputs if not spec.calib
        }
        placement = place(
            model,
            spec.keep_float,
            float_tensors=behind,
            fp8="int8" not in spec.precisions and quantizes(spec),
        )
    survey = Survey(
        model,
        inputs,
        outputs,
        output_specs(part) if unseen else None,
        source_opset,
        is_already_quantized(model),
        placement,
        [refusal for refusal in refusals if not (refusal.needs_plugin and spec.builder.plugins)],
        allowance,
        warnings=_nan_weights(model, placement),
        provenance={"model": source.provenance | {"opset": source_opset}, "opset": opset_of(model)}
        | ({"float_inputs": float_inputs} if float_inputs else {})
        | ({"metadata": metadata} if (metadata := _metadata(model)) else {}),
    )
    if widened:
        message = (
            f"{listing(widened)}, which the model has in bfloat16, are float32 in its graphs and engines"
        )
        survey.warnings.append(Problem(code="bfloat16_widened", message=message))
    if pinning := describe_pinning(survey):
        survey.warnings.append(Problem(code="shape_pinned", message=pinning))
    if unseen:
        message = (
            f'only a plugin runs node "{unseen[0].name}" ({unseen[0].op_type}), so quality is measured '
            f"up to it, on {listing([each.name for each in survey.signature.outputs])}"
        )
        survey.warnings.append(Problem(code="measured_up_to_plugin", message=message))
    return survey


def widens_bfloat16(spec: JobSpec) -> bool:
    """ONNX Runtime could not run it on data, and a GPU before Ampere lacks the type."""
    return bool(spec.data or spec.eval_data) or any(
        each.capability < _FIRST_WITH_BFLOAT16 for each in spec.targets
    )


def describe_pinning(survey: Survey) -> str | None:
    shapes = [f"{t.name} {t.shown_shape}" for t in survey.inputs if t.name in pinned_inputs(survey.model)]
    message = (
        "sizes that the profiles fix decide an If, so its other branch is gone and the model takes only "
        f"{listing(shapes)}; give the profiles a range to keep both branches"
    )
    return message if shapes else None


def _metadata(model: ir.Model) -> dict[str, str]:
    """An engine keeps none of it, so the manifest does."""
    entries = model.metadata_props.items()
    return {
        key: text
        for key, text in entries
        if isinstance(key, str) and isinstance(text, str) and len(text) <= _MOST_METADATA
    }


def _nan_weights(model: ir.Model, placement: Placement) -> list[Problem]:
    """Quality is compared only where the float output is finite, so it would not show them."""
    nodes = [
        node.name
        for node in model.graph
        if node.name in placement.float_layers  # No layer with such a weight is quantized.
        and any(
            v and v.const_value is not None and np.isnan(v.const_value.numpy()).any() for v in node.inputs
        )
    ]
    message = f"the weights of {listing(nodes)} hold NaN, and so will what follows; did training diverge?"
    return [Problem(code="nan_weights", message=message)] if nodes else []
