"""Hold the job to its baseline. This follows the builds, to compare the graphs that engines come from."""

import functools

from calibrant.artifacts.interface import narrowed_profiles, profiles_of
from calibrant.errors import CalibrantError
from calibrant.manifest import BaselineReport, Engine, Manifest
from calibrant.record import Problem
from calibrant_workers.evaluation.challenge import Showing, contest, showing
from calibrant_workers.evaluation.scoring import Comparison
from calibrant_workers.evaluation.simulation import Simulation, save_simulated
from calibrant_workers.graph.files import load_model
from calibrant_workers.pipeline.champion import find_champion, require_same_interface
from calibrant_workers.pipeline.earlier_job import graph_name, published_model
from calibrant_workers.pipeline.samples import reference_batches, yardstick
from calibrant_workers.pipeline.state import FlowState
from calibrant_workers.pipeline.task import StoredModel, Task


def run(task: Task, state: FlowState) -> FlowState:
    alias = task.spec.baseline
    assert alias is not None
    if (champion := find_champion(task, state.plan)) is None:
        message = f"{state.plan.name}@{alias} does not exist yet, so there was nothing to compare with"
        state = state.replace(baseline=BaselineReport(alias=alias, passed=True))
        return state.warn(Problem(code="no_baseline", message=message))
    require_same_interface(task, state.plan, champion)

    @functools.cache
    def shown(stored: str) -> Showing:
        return _evaluate(task, state, StoredModel.model_validate_json(stored))

    judged = [
        each
        for theirs, own in _pairs(state, champion)
        for each in contest(shown(theirs.model_dump_json()), shown(own.model_dump_json()), task.spec.quality)
    ]
    figures = [figure for figure, _ in judged]
    if not figures and task.spec.quality.max_baseline_drop is not None:
        raise CalibrantError(
            "gate_uncheckable", "max_baseline_drop has no figure to go by; give a task metric"
        )
    misses = [words for figure, words in judged if not figure.passed]
    if misses:
        misses[-1] += " (quality.max_baseline_drop sets the limit)"
    built = [engine.details["profiles"] for engine in state.engines if engine.path]
    if built and (narrowed := "; ".join(narrowed_profiles(profiles_of(champion), built[0]))):
        misses.append(f"{narrowed} (give `profiles` that take at least those shapes)")
    report = BaselineReport(
        alias=alias,
        job=champion.job,
        passed=not misses,
        samples=sum(state.reference_samples),
        figures=figures,
    )
    state, lead = state.replace(baseline=report), f"{state.plan.name}@{alias} ({champion.job})"
    if misses:
        return _without_results(state, f"the job falls short of {lead}: {'; '.join(misses)}")
    if doubts := [words for _, words in judged if words]:
        message = f"against {lead}, {'; '.join(doubts)}. Give more eval_data to be sure"
        state = state.warn(Problem(code="gate_within_noise", message=message))
    if not any(figure.against == "labels" for figure in figures) and not (
        figures and _is_same(state, champion)
    ):
        message = (
            f"nothing shows whether the job does its task as well as {lead}; "
            "that takes eval_data with labels, and for all but a classifier a task metric"
        )
        state = state.warn(Problem(code="baseline_unlabelled", message=message))
    return state


def _pairs(state: FlowState, champion: Manifest) -> list[tuple[StoredModel, StoredModel]]:
    """For each engine, the graph of the champion's most like it, and its own."""
    graphs = {
        each.model.name: each.model
        for graph in state.graphs.values()
        for each in (graph, *graph.forms.values())
    }
    theirs = [engine for engine in champion.engines if engine.path]
    names: set[tuple[str, str]] = set()
    for engine in (each for each in state.engines if each.path):
        rival = max(theirs, key=functools.partial(_likeness, engine))
        names.add(
            (rival.details.get("graph") or graph_name(champion, rival.precision), engine.details["graph"])
        )
    if not names:
        passed = next(graph for graph in state.graphs.values() if graph.quality.passed is not False)
        names.add((graph_name(champion, theirs[0].precision), passed.model.name))
    return [(published_model(champion, old), graphs[new]) for old, new in sorted(names)]


def _likeness(one: Engine, other: Engine) -> tuple[bool, ...]:
    return one.target == other.target, one.runtime == other.runtime, one.precision == other.precision


def _evaluate(task: Task, state: FlowState, model: StoredModel) -> Showing:
    path = save_simulated(load_model(task.fetch_model(model)), task.scratch, task.settings)
    simulation = Simulation(path, task.settings)
    comparison = Comparison(yardstick(task, state))
    for batch, actual in simulation.run(reference_batches(task, state, "all")):
        comparison.add(batch, actual)
    return showing(model.name, comparison)


def _is_same(state: FlowState, champion: Manifest) -> bool:
    """Only between two calibrations of one float model are its answers a fair truth."""
    models = (each["model"] for each in (state.plan.provenance, champion.provenance))
    ours, theirs = ({file["sha256"] for file in (each, *each["external_data"])} for each in models)
    return ours == theirs


def _without_results(state: FlowState, message: str) -> FlowState:
    """As after any missed gate, the ranges, the logs and the report are all that is published."""
    error = Problem(code="baseline_gate", message=message)
    held = Problem(
        code=error.code, message="built, but not published, since the job falls short of its baseline"
    )
    return state.replace(
        error=error,
        engines=[each.replace(state="failed", path=None, error=each.error or held) for each in state.engines],
        artifacts={
            path: file
            for path, file in state.artifacts.items()
            if not path.startswith(("engines/", "model."))
        },
    )
