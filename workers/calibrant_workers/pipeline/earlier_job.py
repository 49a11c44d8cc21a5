"""A build-only job: the graphs, ranges and quality that an earlier job published."""

import posixpath
from dataclasses import replace
from typing import Any

from calibrant.errors import CalibrantError
from calibrant.hardware.targets import QUANTIZED, Precision
from calibrant.manifest import Engine, Manifest, part_path
from calibrant.record import Problem, StoredFile
from calibrant.spec import uris
from calibrant.store.preprocessing import compact_inputs_of, preprocess_of
from calibrant.store.published import artifact_key, read_manifest
from calibrant.store.registry import Registry
from calibrant.store.succession import COMPARISONS, lineage
from calibrant_workers.engines.reference import REFERENCE_NAME
from calibrant_workers.graph.files import load_model
from calibrant_workers.graph.profiles import resolve_profiles
from calibrant_workers.graph.trial_shapes import try_profiles
from calibrant_workers.pipeline.earlier_quality import AGAIN, passing, passing_variants, unusable
from calibrant_workers.pipeline.exporting import ranges_failed
from calibrant_workers.pipeline.parts import ENGINE_FILES, GATED_AS, unmerged
from calibrant_workers.pipeline.state import BuildableGraph, FlowState, Plan, Together
from calibrant_workers.pipeline.task import StoredModel, Task
from calibrant_workers.wording import naming

_INHERITED = (
    "model",
    "opset",
    "observed",
    "conversion",
    "calibration",
    "calibration_cache",
    "float_inputs",
    "metadata",
    "metrics",
    "tokenizer_sha256",
    COMPARISONS,
    GATED_AS,
)
_UNUSED_OPTIONS = {
    "data",
    "eval_data",
    "calib",
    "method",
    "keep_float",
    "inputs",
    "preprocess",
    "class_names",
}


def inherit(task: Task) -> FlowState:
    spec = task.spec
    earlier = _read(task, spec.model.removeprefix(uris.JOB).rstrip("/"))
    kept = _kept_engines(earlier, spec.keep_engines or [])
    return _parts_of(task, earlier, kept) if earlier.parts else _graph_of(task, earlier, kept)


def _parts_of(task: Task, earlier: Manifest, kept: list[Engine]) -> FlowState:
    spec, parts = task.spec, []
    if spec.profiles or spec.quality.gates_task or spec.quality.outputs:
        raise unusable(earlier, f"has several parts, so it takes no profiles and no limit on a task; {AGAIN}")
    for part in earlier.parts:
        own = unmerged(earlier.replace(engines=kept), part)
        with naming(part):
            parts.append(_graph_of(replace(task, id=f"{task.id}/{part}"), own, own.engines, part))
    is_alike = spec.asks_for_quantization or earlier.quality.precision in spec.precisions
    if is_alike and earlier.quality.result_of("transcription"):  # There is no data to decode again.
        parts = [each.replace(together=Together(quality=earlier.quality)) for each in parts]
    return parts[0].replace(parts=parts)


def _graph_of(task: Task, earlier: Manifest, kept: list[Engine], part: str | None = None) -> FlowState:
    spec, known = task.spec, earlier.provenance
    if spec.exports_ranges and known.get("observed") != "all":
        raise unusable(earlier, "did not observe every tensor, as a cache export needs; calibrate again")
    qualities, not_tried = passing(task, earlier)
    if gated := known.get(GATED_AS):
        not_tried |= dict.fromkeys(QUANTIZED - {gated}, f"the parts were gated together with it in {gated}")
    names = {precision: graph_name(earlier, precision) for precision in qualities}
    variants = {precision: passing_variants(task, earlier, precision) for precision in qualities}
    wanted = {f"model.{precision}.onnx" for precision in names} | {*names.values(), "ranges.json"}
    wanted |= {variant["graph"] for each in variants.values() for variant in each.values()}
    wanted |= {REFERENCE_NAME} if spec.reference else set()
    if ranges_failed(earlier.quality_by_precision.values()):
        wanted.remove("ranges.json")
    wanted |= {str(each.path) for each in kept}
    wanted |= {each.details[key] for each in kept for key in ENGINE_FILES if key in each.details}
    files = _adopt(task, earlier, part, wanted | {f"{name}.data" for name in wanted})

    def stored(name: str) -> StoredModel:
        return StoredModel(name=name, files={p: files[p] for p in (name, f"{name}.data") if p in files})

    graphs = {
        precision: BuildableGraph(
            model=stored(name),
            quality=qualities[precision],
            fp32_products=known.get("fp32_products", {}).get(precision, []),
            variants={
                key: BuildableGraph(model=stored(variant["graph"]), **variant)
                for key, variant in variants[precision].items()
            },
        )
        for precision, name in names.items()
    }
    plan = Plan(
        name=spec.name or earlier.name,
        part=part,
        model=next(iter(graphs.values())).model,
        inputs=known["inputs"],
        outputs=known["outputs"],
        precisions=list(graphs),
        not_tried=not_tried,
        profiles=spec.profiles or known.get("profiles", []),
        already_quantized=True,
        provenance={key: known[key] for key in _INHERITED if key in known}
        | {"from_job": earlier.job, "from_jobs": lineage(earlier)}
        | {"preprocess": (steps := preprocess_of(known)) and steps.model_dump(mode="json")}
        | {"compact_inputs": {name: each.model_dump() for name, each in compact_inputs_of(known).items()}},
    )
    # Under its own name it is withdrawn with that job. Under another it would be on offer.
    source = Registry(task.store).find(earlier.name) if plan.name != earlier.name else None
    if source and source.withdrawn_with(earlier.job):
        raise unusable(earlier, "is withdrawn; restore it before building from it under another name")
    state = FlowState(plan=plan, graphs=graphs, engines=kept, artifacts=files, spans=known.get("spans", {}))
    if ignored := spec.model_dump(include=_UNUSED_OPTIONS, exclude_defaults=True):
        message = f"job {earlier.job}'s model is built as it is, without {', '.join(ignored)}"
        state = state.warn(Problem(code="option_ignored", message=message))
    if spec.profiles:
        if kept:
            raise unusable(earlier, "has engines for its own profiles; give either profiles or keep_engines")
        profiles = resolve_profiles(spec.profiles, plan.inputs, state.spans)
        model = load_model(task.fetch_model(plan.model))
        try_profiles(model, profiles, {tensor.name for tensor in plan.inputs if tensor.is_shape})
    return state


def described_variants(graph: BuildableGraph) -> dict[str, dict[str, Any]]:
    """As the manifest keeps them for a later job."""
    fields = {"quality", "attention", "float_layers"}
    return {
        name: {"graph": variant.model.name, **variant.model_dump(mode="json", include=fields)}
        for name, variant in graph.variants.items()
    }


def _kept_engines(earlier: Manifest, paths: list[str]) -> list[Engine]:
    engines = {each.path: each for each in earlier.engines if each.path}
    if unknown := [path for path in paths if path not in engines]:
        raise unusable(
            earlier, f"has no engine {unknown[0]!r} to keep; it has {', '.join(engines) or 'none'}"
        )
    folders = set(map(posixpath.dirname, paths))  # The parts of a model stay together.
    kept = (each for path, each in engines.items() if posixpath.dirname(path) in folders)
    return [each.replace(details={"kept_from": earlier.job} | each.details) for each in kept]


def _read(task: Task, job: str) -> Manifest:
    task.sources.check(uris.JOB + job)
    manifest = read_manifest(task.store, job)
    if manifest is None:
        raise CalibrantError(
            "not_found", f"job {job} has published nothing in this store; it is unknown, unfinished or failed"
        )
    return manifest


def graph_name(earlier: Manifest, precision: Precision) -> str:
    paths = {file.path for file in earlier.files}
    for name in (f"model.{precision}-fp16.onnx", f"model.{precision}.onnx"):
        if name in paths:
            return name
    raise unusable(earlier, f"published no {precision} model")


def published_model(earlier: Manifest, name: str) -> StoredModel:
    files = {
        file.path: StoredFile(key=artifact_key(earlier.job, file.path), sha256=file.sha256, size=file.size)
        for file in earlier.files
        if file.path in (name, f"{name}.data")
    }
    return StoredModel(name=name, files=files)


def _adopt(task: Task, earlier: Manifest, part: str | None, paths: set[str]) -> dict[str, StoredFile]:
    """Copy inside the store, so that removing the earlier job takes nothing from this one."""
    files = {}
    for file in earlier.files:
        if file.path in paths:
            key = task.key(file.path)
            task.store.copy(artifact_key(earlier.job, part_path(part, file.path)), key)
            files[file.path] = StoredFile(key=key, sha256=file.sha256, size=file.size)
    return files
