"""The parts of a model as one: which of their graphs run together, and one manifest for them all."""

import posixpath
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from calibrant.hardware.targets import Precision
from calibrant.manifest import Engine, Manifest, Part, QualityReport, part_path
from calibrant.record import Problem
from calibrant.spec.engines import EngineRequest
from calibrant_workers.pipeline.state import BuildableGraph, FlowState
from calibrant_workers.pipeline.task import Task

Graphs = Sequence[BuildableGraph]  # One of each part, in their order.

ENGINE_FILES = ("graph", "lowered_graph", "log")  # Among an engine's details.
GATED_AS = "gated_as"  # In a part's provenance: its precision when the parts were gated together.


def main_precision(task: Task, state: FlowState) -> Precision:
    """The one named. Under `auto`, that of the first engine. Or else the first that passed."""
    if task.spec.precision not in (None, "auto"):
        return state.plan.precisions[0]
    built = [
        each.precision
        for each in state.engines
        if task.spec.precision and not each.error and each.precision in state.graphs
    ]
    passed = [each for each in state.plan.precisions if state.graphs[each].quality.passed is not False]
    return [*built, *passed, *state.plan.precisions][0]


def has_failed(part: FlowState) -> bool:
    return bool(part.error or (part.engines and not _by_folder(part)))


def built_together(task: Task, parts: Sequence[FlowState]) -> list[Graphs]:
    """For each target that has an engine of every part. With no target, the graphs that the job is about."""
    if not task.spec.targets:
        return [[each.graphs[main_precision(task, each)] for each in parts]]

    def graph(part: FlowState, folder: str) -> BuildableGraph:
        graphs = (
            each for standard in part.graphs.values() for each in (standard, *standard.variants.values())
        )
        return next(each for each in graphs if each.model.name == _by_folder(part)[folder].details["graph"])

    return [[graph(each, folder) for each in parts] for folder in _whole_folders(parts)]


def joint_report(parts: Sequence[FlowState], graphs: Graphs) -> QualityReport:
    """Their own figures side by side, each output as PART/OUTPUT."""
    own = {part.plan.part: graph.quality for part, graph in zip(parts, graphs, strict=True)}
    reports = sorted(own.values(), key=lambda each: not each.quantized_layers)
    return QualityReport(
        precision=reports[0].precision,
        measured=all(each.measured for each in reports),
        reason=next((each.reason for each in reports if each.reason), None),
        passed=None if any(each.passed is None for each in reports) else all(each.passed for each in reports),
        sqnr_db=min((each.sqnr_db for each in reports if each.sqnr_db is not None), default=None),
        outputs={
            f"{part}/{name}": each for part, report in own.items() for name, each in report.outputs.items()
        },
        metrics=[
            m.replace(output=f"{part}/{m.output}") for part, report in own.items() for m in report.metrics
        ],
        samples=min(each.samples for each in reports),
        held_out=all(each.held_out for each in reports),
        layers=sum(each.layers for each in reports),
        quantized_layers=sum(each.quantized_layers for each in reports),
    )


def gated_as(part: FlowState, precision: str) -> FlowState:
    return part.replace(plan=part.plan.replace(provenance=part.plan.provenance | {GATED_AS: precision}))


def may_take_fp16(state: FlowState, request: EngineRequest) -> bool:
    """`int8` is asked of a model as a whole, and one part is enough. A decoder's step seldom can give it."""
    others = (each for each in state.parts if each.plan.part != state.plan.part)
    return request.precision == "int8" and any(
        not part.is_built
        or any((each.path, each.precision) == (request.engine().path, "int8") for each in part.engines)
        for part in others
    )


def only_whole(parts: Sequence[FlowState], error: Problem | None) -> list[FlowState]:
    """Without the engines of a target that lacks a part, and with no result at all if none is whole."""
    whole = [] if error else _whole_folders(parts)
    cause = "not published, since " + ("the job missed its gate" if error else "another part has no engine")
    first = next((each.error for part in parts for each in part.engines if each.error), None)
    if (problem := error or first) is None:
        return list(parts)
    held = Problem(code=problem.code, message=cause)
    return [
        part.keeping(whole, held).replace(error=part.error if whole else part.error or error)
        for part in parts
    ]


def merged(manifests: Mapping[str, Manifest], quality: QualityReport) -> Manifest:
    """All but how the job ended, and its files. `manifests` are the parts', as jobs of their own."""
    first = next(iter(manifests.values()))
    models = [each.provenance["model"] for each in manifests.values()]
    files = {file["uri"]: file for each in models for file in (each, *each["external_data"])}
    described = [{key: file[key] for key in ("uri", "size", "sha256")} for file in files.values()]
    shared = ("calibrant", "onnx", "spec", "preprocess", "tokenizer_sha256", "from_job", "from_jobs")
    provenance: dict[str, Any] = {key: first.provenance[key] for key in shared if key in first.provenance}
    provenance["model"] = described[0] | {"external_data": described[1:]}
    for side in ("inputs", "outputs"):
        provenance[side] = [
            tensor | {"name": f"{part}/{tensor['name']}"}
            for part, each in manifests.items()
            for tensor in each.provenance[side]
        ]
    warnings: dict[Problem, list[str]] = {}
    for part, each in manifests.items():
        for warning in each.warnings:
            warnings.setdefault(warning, []).append(part)
    return first.replace(
        engines=[
            _moved(engine, part, partial(part_path, part))
            for part, each in manifests.items()
            for engine in each.engines
        ],
        quality=quality,
        quality_by_precision={},
        parts={part: Part(**dict(each)) for part, each in manifests.items()},
        warnings=[
            warning
            if len(names) == len(manifests)
            else warning.replace(message=f"{', '.join(names)}: {warning.message}")
            for warning, names in warnings.items()
        ],
        provenance=provenance,
    )


def unmerged(manifest: Manifest, part: str) -> Manifest:
    """That part as a job of its own."""
    engines = [each for each in manifest.engines if each.part == part]
    plans = {each.path for each in engines}
    files = (
        each for each in manifest.files if each.path in plans or each.path.startswith(part_path(part, ""))
    )
    return manifest.replace(
        **dict(manifest.parts[part]),
        parts={},
        engines=[_moved(each, None, partial(own_path, part)) for each in engines],
        files=[each.replace(path=own_path(part, each.path)) for each in files],
    )


def own_path(part: str, path: str) -> str:
    """The inverse of `part_path`."""
    if path.startswith("engines/"):
        return f"{posixpath.dirname(path)}/model.plan"
    return path.removeprefix(part_path(part, ""))


def _moved(engine: Engine, part: str | None, move: Callable[[str], str]) -> Engine:
    paths = {key: move(engine.details[key]) for key in ENGINE_FILES if key in engine.details}
    return engine.replace(part=part, path=engine.path and move(engine.path), details=engine.details | paths)


def _by_folder(part: FlowState) -> dict[str, Engine]:
    return {posixpath.dirname(each.path): each for each in part.engines if each.path}


def _whole_folders(parts: Sequence[FlowState]) -> list[str]:
    return [folder for folder in _by_folder(parts[0]) if all(folder in _by_folder(each) for each in parts)]
