"""Compare the job with its baseline, and with the job that it is to replace.

This follows the builds, to compare the graphs that engines come from.
"""

from calibrant.artifacts.interface import narrowed_profiles, profiles_of
from calibrant.errors import CalibrantError
from calibrant.manifest import BaselineReport, Manifest
from calibrant.record import Problem
from calibrant.store.succession import COMPARISONS
from calibrant_workers.pipeline.champion import find_champion, incomparable, require_same_interface
from calibrant_workers.pipeline.duel import Duel
from calibrant_workers.pipeline.state import FlowState
from calibrant_workers.pipeline.task import Task


def run(task: Task, state: FlowState) -> FlowState:
    spec = task.spec
    state = _against_baseline(task, state, spec.baseline) if spec.baseline else state
    if state.error or spec.promote == spec.baseline or state.reference is None:
        return state
    # Nobody asked for this comparison, so it decides only the promotion.
    present = find_champion(task, state.plan, spec.promote)
    if present and not incomparable(task, state.plan, present):
        return _with_comparison(state, present, Duel(task, state, present).doubt)
    return state


def _against_baseline(task: Task, state: FlowState, alias: str) -> FlowState:
    suspicion = next((each for each in state.warnings if each.code == "labels_suspect"), None)
    if (champion := find_champion(task, state.plan, alias)) is None:
        message = f"{state.plan.name}@{alias} does not exist yet, so there was nothing to compare with"
        state = state.replace(baseline=BaselineReport(alias=alias, passed=True))
        return state.warn(Problem(code="no_baseline", message=message))
    require_same_interface(task, state.plan, champion)
    duel = Duel(task, state, champion)
    if not duel.rulings and task.spec.quality.max_baseline_drop is not None:
        raise CalibrantError(
            "gate_uncheckable", "max_baseline_drop has no figure to go by; give a task metric"
        )
    misses = [each.words for each in duel.rulings if not each.figure.passed]
    if misses:
        misses[-1] += " (quality.max_baseline_drop sets the limit)"
    elif suspicion:  # Neither model does better than chance, so the labels are at fault.
        raise CalibrantError(suspicion.code, suspicion.message)
    built = [engine.details["profiles"] for engine in state.engines if engine.path]
    if built and (narrowed := "; ".join(narrowed_profiles(profiles_of(champion.engines), built[0]))):
        misses.append(f"{narrowed} (give `profiles` that take at least those shapes)")
    report = BaselineReport(
        alias=alias,
        job=champion.job,
        passed=not misses,
        doubt=None if misses else duel.doubt,
        samples=sum(state.reference_samples),
        figures=[each.figure for each in duel.rulings],
    )
    state, lead = state.replace(baseline=report), f"{state.plan.name}@{alias} ({champion.job})"
    if misses:
        return _without_results(state, f"the job falls short of {lead}: {'; '.join(misses)}")
    if duel.doubt:
        message = (
            f"the job is not shown to be as good as {lead}, so its promotion has to be forced: {duel.doubt}"
        )
        state = state.warn(Problem(code="quality_unproven", message=message))
    return _with_comparison(state, champion, duel.doubt)


def _with_comparison(state: FlowState, champion: Manifest, doubt: str | None) -> FlowState:
    known = state.plan.provenance
    compared = known.get(COMPARISONS, {}) | {champion.job: doubt}
    return state.replace(plan=state.plan.replace(provenance=known | {COMPARISONS: compared}))


def _without_results(state: FlowState, message: str) -> FlowState:
    """As after any missed gate, the ranges, the logs and the report are all that is published."""
    error = Problem(code="baseline_gate", message=message)
    held = Problem(
        code=error.code, message="built, but not published, since the job falls short of its baseline"
    )
    return state.keeping([], held).replace(error=error)
