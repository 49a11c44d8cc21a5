"""Gather what a job made into its exports, report and manifest, ready to be published."""

import importlib.metadata
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import calibrant
from calibrant.artifacts.ranges import Ranges
from calibrant.jobs.steps import Ending
from calibrant.manifest import Engine, Manifest, ManifestFile, part_path
from calibrant.record import Problem, StoredFile
from calibrant.spec.quality import Quality
from calibrant_workers.evaluation.noise import DB_LIMIT
from calibrant_workers.pipeline.earlier_job import described_variants
from calibrant_workers.pipeline.execution import with_reference_file
from calibrant_workers.pipeline.exporting import write_exports
from calibrant_workers.pipeline.parts import (
    built_together,
    has_failed,
    joint_report,
    main_precision,
    merged,
    only_whole,
)
from calibrant_workers.pipeline.samples import limits_of
from calibrant_workers.pipeline.state import FlowState, Publication
from calibrant_workers.pipeline.task import Task
from calibrant_workers.report.page import render
from calibrant_workers.report.search_record import SearchRecord
from calibrant_workers.stats.record import load_statistics

Files = dict[str, StoredFile]  # By the path they are published under.


def run(task: Task, state: FlowState) -> Publication:
    manifest, files = _of_parts(task, state) if state.parts else _of_graph(task, state)
    content = f"{manifest.replace(files=_listing(files)).model_dump_json(indent=2)}\n"
    return Publication(manifest=task.save("manifest.json", content.encode()), files=files)


def _of_parts(task: Task, state: FlowState) -> tuple[Manifest, Files]:
    quality, problem = (state.together.quality, state.together.problem) if state.together else (None, None)
    missed = problem if quality and quality.passed is False else None
    causes = (p.error.replace(message=f"{p.plan.part}: {p.error.message}") for p in state.parts if p.error)
    error = next(causes, missed)
    parts = [each for each in only_whole(state.parts, error) if each.graphs]  # The others had no turn.
    manifests, files = {}, Files()
    for part in parts:
        name = str(part.plan.part)
        manifests[name], own = _of_graph(replace(task, id=f"{task.id}/{name}"), part)
        files |= {part_path(name, path): file for path, file in own.items()}
    graphs = [*built_together(task, parts), [each.graphs[main_precision(task, each)] for each in parts]][0]
    manifest = merged(manifests, quality or joint_report(parts, graphs))
    ending = _ending(error, manifest.engines)
    warnings = [each for each in manifest.warnings if not (each.code == "labels_unused" and quality)]
    warnings += [problem] if problem and not missed else []
    manifest = manifest.replace(state=ending.state, error=ending.error, warnings=warnings)
    page = render(
        manifest,
        Quality(min_sqnr_db=-DB_LIMIT),
        _with_decoded(task, state, SearchRecord()),
        None,
        {},
        {},
        None,
    )
    return manifest, files | {"report.html": task.save("report.html", page.encode(errors="replace"))}


def _of_graph(task: Task, state: FlowState) -> tuple[Manifest, Files]:
    own = state.own(task)
    is_held = state.plan.part and has_failed(state)
    state = state if is_held else with_reference_file(own, write_exports(own, state))
    files, ending = dict(state.artifacts), _ending(state.error, state.engines)
    search_record = task.load(state.search_record, SearchRecord) if state.search_record else SearchRecord()
    search_record = _with_decoded(task, state, search_record)
    manifest = Manifest(
        job=task.job,
        name=state.plan.name,
        state=ending.state,
        created_at=datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        submitted_by=task.submitted_by,
        error=ending.error,
        files=_listing(files),
        engines=state.engines,
        quality=state.graphs[main_precision(task, state)].quality,
        quality_by_precision={precision: graph.quality for precision, graph in state.graphs.items()},
        baseline=state.baseline,
        warnings=state.warnings,
        provenance=_provenance(task, state, search_record),
    )
    files["report.html"] = task.save("report.html", _report(own, state, manifest, search_record))
    return manifest, files


def _with_decoded(task: Task, state: FlowState, search_record: SearchRecord) -> SearchRecord:
    stored = state.together and state.together.changed
    changed = task.load(stored, SearchRecord).changed if stored else None
    return search_record.replace(changed=changed or search_record.changed)


def _report(task: Task, state: FlowState, manifest: Manifest, search_record: SearchRecord) -> bytes:
    ranges = task.load(state.artifacts["ranges.json"], Ranges) if "ranges.json" in state.artifacts else None
    statistics = task.statistics(state.calibration)
    smoothed = load_statistics(task.store.read(search_record.smoothed.key)) if search_record.smoothed else {}
    page = render(
        manifest, limits_of(task, state), search_record, ranges, statistics, smoothed, state.calibration
    )
    return page.encode(errors="replace")


def _ending(error: Problem | None, engines: list[Engine]) -> Ending:
    if error:
        return Ending(state="failed", error=error)
    failures = [(engine, engine.error) for engine in engines if engine.error]
    if not failures:
        return Ending(state="succeeded")
    codes = {error.code for _, error in failures}
    error = Problem(
        code=codes.pop() if len(codes) == 1 else "build_failed",
        message="\n".join(
            f"{engine.gpu} ({', '.join(filter(None, [engine.target, engine.part]))}): {error.message}"
            for engine, error in failures
        ),
    )
    return Ending(state="failed" if len(failures) == len(engines) else "partial", error=error)


def _listing(files: dict[str, StoredFile]) -> list[ManifestFile]:
    return [
        ManifestFile(path=path, sha256=file.sha256, size=file.size) for path, file in sorted(files.items())
    ]


def _provenance(task: Task, state: FlowState, search_record: SearchRecord) -> dict[str, Any]:
    provenance = state.plan.provenance | {
        "calibrant": calibrant.__version__,
        "onnx": importlib.metadata.version("onnx"),
        # A webhook's address often holds a secret.
        "spec": task.spec.model_dump(mode="json", exclude={"webhook"}, exclude_defaults=True),
        **state.plan.model_dump(include={"inputs", "outputs", "profiles"}),
        "spans": {name: span.model_dump(exclude_none=True) for name, span in state.spans.items()},
        "fp32_products": {precision: graph.fp32_products for precision, graph in state.graphs.items()},
        "seconds": state.seconds,
    }
    if variants := {
        precision: described_variants(graph) for precision, graph in state.graphs.items() if graph.variants
    }:
        provenance["forms"] = variants
    if first := state.calibration:
        provenance["calibration"] = {
            **first.model_dump(exclude={"kept", "statistics"}),
            "statistics_sha256": first.statistics.sha256,
            "rounds": 2 if search_record.smoothed else 1,
        }
    return provenance
