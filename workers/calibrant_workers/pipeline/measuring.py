"""Measuring the graph that gets built, and what its verdict has to own up to."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from calibrant.hardware.targets import Precision
from calibrant.manifest import QualityReport
from calibrant.record import Problem
from calibrant_workers.evaluation.batches import Arrays, ReferenceBatch
from calibrant_workers.evaluation.changes import MostChanged
from calibrant_workers.evaluation.default_limits import drops_of
from calibrant_workers.evaluation.gate import NO_SAMPLES, Verdict, checks_of, judge
from calibrant_workers.evaluation.scoring import Comparison
from calibrant_workers.evaluation.simulation import Simulation, save_simulated
from calibrant_workers.graph.files import load_model
from calibrant_workers.pipeline.samples import choosing_batches, limits_of, reference_batches, yardstick
from calibrant_workers.pipeline.state import FlowState
from calibrant_workers.pipeline.task import Task
from calibrant_workers.report.samples import show
from calibrant_workers.search.account import ChangedSample


def measure(
    task: Task,
    state: FlowState,
    precision: Precision,
    model: Path,
    was_chosen: bool,
    on_choosing: Callable[[ReferenceBatch, Arrays], None] | None = None,
) -> tuple[Verdict, list[ChangedSample]]:
    """A chosen graph's figures come from the samples that had no say. It must pass on all samples too."""
    limits = limits_of(task, state)
    if state.reference is None:
        return judge(QualityReport(precision=precision, measured=False, reason=NO_SAMPLES), limits), []
    simulation = Simulation(save_simulated(load_model(model), task.scratch, task.settings), task.settings)
    whole, apart = (Comparison(yardstick(task, state)) for _ in range(2))
    changed = MostChanged(whole.tasks[0].scorer if whole.tasks else None)
    runs = simulation.run(reference_batches(task, state, "all"))
    for (batch, actual), chose in zip(runs, choosing_batches(state), strict=True):
        changed.add(batch, whole.add(batch, actual))
        if was_chosen and not chose:
            apart.add(batch, actual)
        if on_choosing and chose:
            on_choosing(batch, actual)

    own = apart.report(precision)
    report = whole.report(precision, with_intervals=not own.measured or bool(drops_of(limits)))
    verdict = judge(report, limits)
    if is_apart := len(checks_of(own, limits)) == len(verdict.checks) and own.measured and not verdict.missed:
        verdict = judge(own, limits)
    elif own.measured and not drops_of(limits):
        # A miss on all samples is given as it is, and so is a metric that one half lacks.
        verdict = judge(whole.report(precision), limits)
    quality = verdict.quality.replace(
        held_out=state.plan.held_out, chosen_on_same_samples=was_chosen and not is_apart
    )
    warnings = [*verdict.warnings, *(_doubts(task, state, verdict) if quality.passed else ())]
    shown = [show(change, changed.scorer, precision) for change in changed.changes]
    return replace(verdict, quality=quality, warnings=warnings), shown


def _doubts(task: Task, state: FlowState, verdict: Verdict) -> Iterator[Problem]:
    quality, limits = verdict.quality, limits_of(task, state)
    lead = f"the {quality.precision} model"
    if state.plan.already_quantized and all(each.against == "float" for each in quality.metrics):
        message = (
            f"{lead} came with its Q/DQ, so it is compared with itself as it came; only labels can show "
            "what its quantization cost"
        )
        yield Problem(code="compared_with_itself", message=message)
    elif near := [
        each.words for each in verdict.checks if not each.is_sure and (limits.sets_limit or not each.is_sqnr)
    ]:
        message = (
            f"{lead} meets its gate by less than {quality.samples:,} samples can tell: {'; '.join(near)}. "
            "Give more eval_data, and raise quality.samples, to be sure"
        )
        yield Problem(code="gate_within_noise", message=message)
    given = [each for each in state.plan.metrics if not each.implied]
    if missing := [each.spec.type for each in given if not quality.result_of(each.spec.type, each.output)]:
        yield Problem(
            code="option_ignored",
            message=f"metric {missing[0]} found nothing to count in the evaluation samples",
        )
