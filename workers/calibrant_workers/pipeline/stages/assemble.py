"""Gather what a job made into its exports, report and manifest, ready to be published."""

import importlib.metadata
from datetime import UTC, datetime
from typing import Any

import calibrant
from calibrant.artifacts.ranges import Ranges
from calibrant.hardware.targets import Precision
from calibrant.jobs.steps import Ending
from calibrant.manifest import Manifest, ManifestFile
from calibrant.record import Problem, StoredFile
from calibrant_workers.pipeline.earlier_job import described_forms
from calibrant_workers.pipeline.execution import with_reference_file
from calibrant_workers.pipeline.exporting import write_exports
from calibrant_workers.pipeline.samples import limits_of
from calibrant_workers.pipeline.state import FlowState, Publication
from calibrant_workers.pipeline.task import Task
from calibrant_workers.report.page import render
from calibrant_workers.report.search_record import SearchRecord
from calibrant_workers.stats.record import load_statistics


def run(task: Task, state: FlowState) -> Publication:
    state = with_reference_file(task, write_exports(task, state))
    files, ending = dict(state.artifacts), _ending(state)
    search_record = task.load(state.search_record, SearchRecord) if state.search_record else SearchRecord()
    manifest = Manifest(
        job=task.job,
        name=state.plan.name,
        state=ending.state,
        created_at=datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        submitted_by=task.submitted_by,
        error=ending.error,
        files=_listing(files),
        engines=state.engines,
        quality=state.graphs[_main_precision(task, state)].quality,
        quality_by_precision={precision: graph.quality for precision, graph in state.graphs.items()},
        baseline=state.baseline,
        warnings=state.warnings,
        provenance=_provenance(task, state, search_record),
    )
    files["report.html"] = task.save("report.html", _report(task, state, manifest, search_record))
    content = f"{manifest.replace(files=_listing(files)).model_dump_json(indent=2)}\n"
    return Publication(manifest=task.save("manifest.json", content.encode()), files=files)


def _main_precision(task: Task, state: FlowState) -> Precision:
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


def _report(task: Task, state: FlowState, manifest: Manifest, search_record: SearchRecord) -> bytes:
    ranges = task.load(state.artifacts["ranges.json"], Ranges) if "ranges.json" in state.artifacts else None
    statistics = task.statistics(state.calibration)
    smoothed = load_statistics(task.store.read(search_record.smoothed.key)) if search_record.smoothed else {}
    page = render(
        manifest, limits_of(task, state), search_record, ranges, statistics, smoothed, state.calibration
    )
    return page.encode(errors="replace")


def _ending(state: FlowState) -> Ending:
    if state.error:
        return Ending(state="failed", error=state.error)
    failures = [(engine, engine.error) for engine in state.engines if engine.error]
    if not failures:
        return Ending(state="succeeded")
    codes = {error.code for _, error in failures}
    error = Problem(
        code=codes.pop() if len(codes) == 1 else "build_failed",
        message="\n".join(f"{engine.gpu} ({engine.target}): {error.message}" for engine, error in failures),
    )
    return Ending(state="failed" if len(failures) == len(state.engines) else "partial", error=error)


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
    if forms := {
        precision: described_forms(graph) for precision, graph in state.graphs.items() if graph.forms
    }:
        provenance["forms"] = forms
    if first := state.calibration:
        provenance["calibration"] = {
            **first.model_dump(exclude={"kept", "statistics"}),
            "statistics_sha256": first.statistics.sha256,
            "rounds": 2 if search_record.smoothed else 1,
        }
    return provenance
