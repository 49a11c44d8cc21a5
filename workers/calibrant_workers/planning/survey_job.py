"""What a job's cache and profiles show, and whether its converted model still computes the same."""

from pathlib import Path

from calibrant.record import Problem
from calibrant.sources.reader import Sources
from calibrant.spec import JobSpec
from calibrant.spec.data import DataOptions
from calibrant.spec.shapes import Profile
from calibrant_workers.graph.blame import blaming_the_model
from calibrant_workers.graph.equivalence import compare_outputs, made_up_feeds
from calibrant_workers.graph.files import save_to_run
from calibrant_workers.graph.interface import input_specs, output_specs
from calibrant_workers.graph.memory import memory_cap, refusing_beyond
from calibrant_workers.graph.profiles import misnamed_axes, resolve_profiles
from calibrant_workers.graph.rewrites.bfloat16 import widen_bfloat16
from calibrant_workers.graph.rewrites.compact_inputs import compact_inputs
from calibrant_workers.graph.rewrites.opset import opset_of, was_converted
from calibrant_workers.graph.rewrites.shapes import declare_ranks, forget_axis_names
from calibrant_workers.graph.runtime import RuntimeRefusalError
from calibrant_workers.graph.tensors import float_activations, random_nodes
from calibrant_workers.graph.trial_shapes import try_profiles
from calibrant_workers.planning.imported_cache import import_cache
from calibrant_workers.planning.source_model import SourceModel
from calibrant_workers.planning.survey import Survey, quantizes, widens_bfloat16
from calibrant_workers.signature import join_spans
from calibrant_workers.wording import listing

_ACTIVATIONS_PER_INPUT = 64  # In bytes: generous for what one run holds at a time.
_READING = set(DataOptions.model_fields) - {"inputs"}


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
    if widens_bfloat16(spec):
        widen_bfloat16(original)
    try:
        if random_nodes(survey.model):
            raise RuntimeRefusalError("it has random operators")
        save_to_run(original, paths[0])
        save_to_run(survey.model, paths[1])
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
