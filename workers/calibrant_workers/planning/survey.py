"""Everything that can be known of a job from its model, its spec and a few of its shards."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from calibrant.errors import CalibrantError
from calibrant.hardware.targets import QUANTIZED, Precision, Runtime
from calibrant.record import Problem
from calibrant.sources.reader import SourceFile, Sources
from calibrant.spec import JobSpec
from calibrant.spec.data import FOLDER_LABELS, DataOptions, Preprocess
from calibrant.spec.shapes import Profile
from calibrant_workers.evaluation.generation import Generation
from calibrant_workers.evaluation.metrics.base import Signature
from calibrant_workers.graph.blame import blaming_the_model
from calibrant_workers.graph.equivalence import compare_outputs, made_up_feeds
from calibrant_workers.graph.files import save_model
from calibrant_workers.graph.interface import input_specs, output_specs
from calibrant_workers.graph.memory import check_constants, memory_allowance, memory_cap, refusing_beyond
from calibrant_workers.graph.normalize import normalize
from calibrant_workers.graph.plugins import beyond_plugins, runnable_part
from calibrant_workers.graph.profiles import check_profiles, misnamed_axes, resolve_profiles
from calibrant_workers.graph.rewrites.bfloat16 import bfloat16_interface, widen_bfloat16
from calibrant_workers.graph.rewrites.branch_layers import lift_layers
from calibrant_workers.graph.rewrites.compact_inputs import compact_inputs
from calibrant_workers.graph.rewrites.decided_branches import pinned_inputs
from calibrant_workers.graph.rewrites.opset import opset_of, was_converted
from calibrant_workers.graph.rewrites.shapes import declare_ranks, forget_axis_names
from calibrant_workers.graph.runtime import RuntimeRefusalError
from calibrant_workers.graph.support import Refusal, find_refusals, is_already_quantized
from calibrant_workers.graph.tensors import all_values, float_activations, random_nodes
from calibrant_workers.graph.text_inputs import with_tokens
from calibrant_workers.graph.trial_shapes import try_profiles
from calibrant_workers.graph.validity import check_loads
from calibrant_workers.planning.data import Data, DataSurvey, is_picture
from calibrant_workers.planning.data_files import find_data
from calibrant_workers.planning.imported_cache import ImportedCache, import_cache
from calibrant_workers.planning.raw_data import Converted, Keep, RawData
from calibrant_workers.planning.source_model import SourceModel
from calibrant_workers.planning.ultralytics import own_preprocess
from calibrant_workers.quantization.layers import find_layers
from calibrant_workers.quantization.placement import Placement, place
from calibrant_workers.quantization.rewriter import name_of
from calibrant_workers.raw.feeding import Feeder
from calibrant_workers.raw.fields import refuse_idle_fields
from calibrant_workers.shards.reader import ShardReader
from calibrant_workers.signature import OutputSpec, TensorSpec, join_spans
from calibrant_workers.wording import listing

_ACTIVATIONS_PER_INPUT = 64  # In bytes: generous for what one run holds at a time.
_FIRST_WITH_BFLOAT16 = 80
_MOST_METADATA = 1 << 17  # Characters of one entry.
_READING = set(DataOptions.model_fields) - {"inputs"}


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
        signature = Signature(self.inputs, self.measured_outputs or self.outputs)
        return signature.without_caches() if self.generation else signature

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
    allowance = memory_allowance(model, sum(file["size"] for file in source.files))
    must_run = bool(spec.data or spec.eval_data)
    widens = _widens_bfloat16(spec)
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
    placement = place(
        model,
        spec.keep_float,
        float_tensors={
            name_of(each): "follows a plugin" for node in unseen for each in node.outputs if not spec.calib
        },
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


def _widens_bfloat16(spec: JobSpec) -> bool:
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


def survey_data(survey: Survey, spec: JobSpec, sources: Sources, scratch: Path, keep: Keep) -> JobSpec:
    """Return the spec with what a dataset and the model's metadata add to it."""
    found = find_data(spec, sources, survey.model.metadata_props)
    spec, survey.label_files = found.spec, found.labels
    places, steps = (spec.data, spec.eval_data), spec.preprocess
    survey.inputs = with_tokens(survey.model, survey.inputs, scratch)
    if not steps and any(map(is_picture, chain(*found.sets))):
        steps = own_preprocess(spec, survey.model.metadata_props, survey.inputs)
    raw = RawData(sources, survey.signature, spec.reading_with(steps), scratch, keep, survey.feeder)
    survey.preprocess, converted = raw.preprocess, raw.convert(found.sets)
    reader = ShardReader(survey.inputs, spec.reading_with(raw.preprocess))
    shards = DataSurvey(sources, reader, scratch)
    survey.data, survey.eval_data = (
        replace(shards.survey(each.files, ", ".join(where)), packed=each.packed, is_raw=each.is_raw)
        if where
        else Data()
        for each, where in zip(converted, places, strict=True)
    )
    if spec.preprocess and (survey.data.example or survey.eval_data.example):
        refuse_idle_fields(
            spec.preprocess, _kinds_of_data(survey, [each for each in converted if each.is_raw])
        )
    if spec.batch_size and (fixed := reader.layout.fixed_batch) not in (None, spec.batch_size):
        message = f"batch_size is not used, since the model takes batches of {fixed} only"
        survey.warnings.append(Problem(code="option_ignored", message=message))
    survey.warnings += [warning for each in converted for warning in each.warnings]
    survey.warnings += [*found.warnings, *survey.data.warnings, *survey.eval_data.warnings]
    survey.provenance |= raw.described(has_pictures=survey.data.has_pictures or survey.eval_data.has_pictures)
    _check_labels(spec, survey.eval_data if spec.eval_data else survey.data)
    return spec


def _kinds_of_data(survey: Survey, made: list[Converted]) -> list[str]:
    steps = survey.preprocess or Preprocess()
    found = {
        "pictures": survey.data.has_pictures or survey.eval_data.has_pictures,
        "sound": made and steps.sample_rate,
        "text": made and steps.tokenizer,
        "tables": any(not each.packed for each in made),
        "label lists": survey.label_files,
    }
    return [kind for kind, is_there in found.items() if is_there]


def survey_job(survey: Survey, source: SourceModel, spec: JobSpec, sources: Sources, scratch: Path) -> None:
    """Add what the cache and the profiles show, and refuse what cannot work together."""
    if shared := survey.shared_shards:
        message = f"quality is not measured on held-out data, since data holds {listing(shared, 3)} too"
        survey.warnings.append(Problem(code="not_held_out", message=message))
    if not (spec.data or spec.eval_data) and (
        idle := spec.model_dump(include=_READING, exclude_defaults=True)
    ):
        message = f"there is no data, so the job goes without {', '.join(idle)}"
        survey.warnings.append(Problem(code="option_ignored", message=message))
    if spec.calib and (survey.already_quantized or not (quantizes(spec) or spec.exports_ranges)):
        cause = "the model has scales of its own" if survey.already_quantized else "nothing is quantized"
        survey.warnings.append(Problem(code="option_ignored", message=f"calib is not used, since {cause}"))
    elif spec.calib:
        activations = float_activations(survey.model)
        needed, renamed = survey.placement.tensors, survey.provenance.get("float_inputs", {})
        survey.cache = import_cache(sources, spec.calib, scratch, activations, needed, renamed)
        survey.warnings += survey.cache.warnings
        survey.provenance["calibration_cache"] = survey.cache.provenance
    with refusing_beyond(survey.allowance):
        _check_shapes(survey, spec)
    if was_converted(survey.model):
        with blaming_the_model(source.load):
            _compare_with_original(survey, source, spec, scratch)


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


def _check_labels(spec: JobSpec, data: Data) -> None:
    if data.is_raw:  # A table's first rows may be unlabelled.
        return
    if spec.label_key not in (None, FOLDER_LABELS) and data.example is not None and not data.has_labels:
        raise CalibrantError(
            "data_mismatch",
            f'label_key is "{spec.label_key}", but shard {data.shards[0].name} has no such array',
        )


def _check_shapes(survey: Survey, spec: JobSpec) -> None:
    spans = join_spans([survey.data.spans, survey.eval_data.spans])
    ranks = {name: len(bounds.min) for profile in spec.profiles for name, bounds in profile.items()}
    declare_ranks(survey.model, ranks | {name: len(span.min) for name, span in spans.items()})
    if misnamed := misnamed_axes(spec.profiles, survey.inputs, spans):
        forget_axis_names(survey.model, misnamed)
        renamed = zip(survey.inputs, input_specs(survey.model), strict=True)
        survey.inputs = [new.replace(tokens=old.tokens) for old, new in renamed]
        survey.outputs = output_specs(survey.model)
    if not (spec.targets or spec.profiles or spans) or ((spec.data or spec.eval_data) and not spans):
        return
    profiles = survey.profiles = resolve_profiles(spec.profiles, survey.inputs, spans)
    if spec.profiles:
        try_profiles(survey.model, profiles, {tensor.name for tensor in survey.inputs if tensor.is_shape})
    elif profiles and not spans:
        message = "with no data and no profile, the engine takes a batch of 1 only; for more, give `profiles`"
        survey.warnings.append(Problem(code="default_profile", message=message))


def _first_profile(survey: Survey, spec: JobSpec) -> Profile:
    """Complete it, so that an input that it leaves out agrees with the others."""
    if spec.data or spec.eval_data or not spec.profiles:  # Then nothing has shown that it can be.
        return {}
    return next(iter(resolve_profiles(spec.profiles, survey.inputs, {})), {})


def _compare_with_original(survey: Survey, source: SourceModel, spec: JobSpec, scratch: Path) -> None:
    example = survey.data.example or survey.eval_data.example
    original, paths = source.load(), (scratch / "original.onnx", scratch / "converted.onnx")
    # What the original declares is no part of what it computes.
    original.ir_version = max(min(original.ir_version, survey.model.ir_version), 4)
    compact_inputs(original, spec.inputs)
    if _widens_bfloat16(spec):
        widen_bfloat16(original)
    try:
        if random_nodes(survey.model):
            raise RuntimeRefusalError("it has random operators")
        save_model(original, paths[0], apart=True)
        save_model(survey.model, paths[1], apart=True)
        with memory_cap(survey.allowance):
            feeds = example.arrays if example else made_up_feeds(survey.inputs, _first_profile(survey, spec))
        with memory_cap(survey.allowance + _ACTIVATIONS_PER_INPUT * sum(f.nbytes for f in feeds.values())):
            sqnr_db = compare_outputs(*paths, survey.outputs, feeds)
    except (RuntimeRefusalError, MemoryError) as error:
        cause = "that takes too much memory" if isinstance(error, MemoryError) else error
        message = (
            f"the model was converted from opset {survey.source_opset} to {opset_of(survey.model)}, but the "
            f"original could not be run to compare their outputs: {cause}"
        )
        survey.warnings.append(Problem(code="conversion_unchecked", message=message))
    else:
        survey.provenance["conversion"] = {"sqnr_db": round(sqnr_db, 1), "on": "data" if example else "noise"}
