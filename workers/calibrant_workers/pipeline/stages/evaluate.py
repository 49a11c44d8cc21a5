"""Try candidates on the evaluation samples, each for as long as it keeps up with the best before it."""

import math
import shutil
from collections.abc import Iterator
from itertools import islice

from calibrant.artifacts.figures import metric_title
from calibrant.record import Record, StoredFile
from calibrant_workers.evaluation.batches import Arrays
from calibrant_workers.evaluation.gate import checks_of
from calibrant_workers.evaluation.probing import Findings
from calibrant_workers.evaluation.scoring import Comparison
from calibrant_workers.evaluation.simulation import Simulation, save_simulated
from calibrant_workers.evaluation.switches import switchable_scales
from calibrant_workers.inference.device import choose_device
from calibrant_workers.pipeline.fp16_findings import with_peaks
from calibrant_workers.pipeline.recipes import quantizer_for
from calibrant_workers.pipeline.samples import choosing_sizes, limits_of, reference_batches, yardstick
from calibrant_workers.pipeline.state import FlowState, Heat
from calibrant_workers.pipeline.task import Task
from calibrant_workers.search.progress import Trial
from calibrant_workers.search.race import Split, legs
from calibrant_workers.search.recipe import Recipe
from calibrant_workers.thread_pool import array_threads, in_order


class Trials(Record):
    trials: list[Trial]


def split(task: Task, state: FlowState) -> list[Heat]:
    return state.to_evaluate


def run(task: Task, state: FlowState, order: Heat) -> Trials:
    recipes, lengths = [task.load(each, Recipe) for each in order.recipes], legs(choosing_sizes(state))
    simulations = _simulations(task, state, recipes)
    trials: list[Trial] = []
    leader: list[Split] = []
    for stored, recipe in zip(order.recipes, recipes, strict=True):
        simulation, switches = next(simulations)
        closely = task.spec.quality.gates_task or bool(state.search.missed)
        comparison = Comparison(yardstick(task, state), closely=closely)
        batches = reference_batches(task, state, "choosing")
        splits: list[Split] = []
        sqnr_db: list[float] = []
        for leg, length in enumerate(lengths):
            for batch, actual in simulation.run(islice(batches, length), switches):
                sqnr_db += comparison.add(batch, actual).sqnr_db
            if (is_last := leg == len(lengths) - 1) or len(recipes) > 1:
                trial = _trial(task, state, stored, recipe, comparison)
                splits.append(Split(trial.rank, (*sqnr_db,)))
            if leader and splits[leg].drops_out(leader[leg], 0 if is_last else order.patience or math.inf):
                trial = trial.replace(dropped=True)
                break
        else:
            leader = splits
        del simulation  # Two sessions need not be in memory at once.
        trials.append(trial)
        task.log(_in_words(trial))
    return Trials(trials=trials)


def join(task: Task, state: FlowState, results: list[Trials]) -> FlowState:
    trials = [trial for each in results for trial in each.trials]
    return state.replace(to_evaluate=[], search=state.search.with_trials(trials))


def _simulations(task: Task, state: FlowState, recipes: list[Recipe]) -> Iterator[tuple[Simulation, Arrays]]:
    """Rounding to FP16 is slow and seldom changes the order, so the search first does without."""
    rounds_fp16 = state.search.rounds_fp16 or state.search.findings
    if not rounds_fp16 and len(recipes) > 1 and all(map(recipes[0].differs_in_scales, recipes)):
        model, scales_for = switchable_scales(quantizer_for(task, state, recipes[0]))
        simulation = Simulation(save_simulated(model, task.scratch, task.settings), task.settings)
        del model
        yield from ((simulation, scales_for(recipe.ranges)) for recipe in recipes)
        return

    def prepare(number: int) -> tuple[Simulation, Arrays]:
        quantizer, folder = quantizer_for(task, state, recipes[number]), task.scratch / str(number)
        if rounds_fp16:
            stored = state.search.findings
            findings = task.load(stored, Findings) if stored else with_peaks(task, state, quantizer, folder)
            path = save_simulated(
                quantizer.fp16_graph(findings.peaks, findings.fragile)[0], folder, task.settings
            )
        else:
            path = save_simulated(quantizer.graph(), folder, task.settings)
        del quantizer  # Its weights need not stay in memory beside the session's.
        simulation = Simulation(path, task.settings)
        shutil.rmtree(folder)
        return simulation, {}

    numbers = range(len(recipes))
    # A GPU worker's cores are idle, and its sessions hold their weights in 8 bits.
    on_gpu = choose_device(task.settings) == "cuda"
    yield from in_order(prepare, numbers, array_threads()) if on_gpu else map(prepare, numbers)


def _trial(task: Task, state: FlowState, stored: StoredFile, recipe: Recipe, comparison: Comparison) -> Trial:
    report = comparison.report(recipe.precision, with_intervals=state.search.recovery is not None)
    checks = checks_of(report, limits_of(task, state))
    # A default limit on the task is seldom near, and steers only once it has been missed.
    steering = [each for each in checks if task.spec.quality.sets_limit or each.key in state.search.missed]
    return Trial(
        label=recipe.label,
        recipe=stored,
        method=recipe.method,
        float_layers=len(recipe.float_layers),
        quality=report.replace(outputs={}),
        passed=all(check.margin >= 0 for check in checks),
        is_sure=all(check.is_sure for check in checks),
        margin_db=min((check.margin for check in checks if check.is_sqnr), default=0),
        closeness=comparison.closeness([check.key for check in steering if not check.is_sqnr]),
    )


def _in_words(trial: Trial) -> str:
    report = trial.quality
    if not report.measured:
        return f"{trial.label}: no output"
    figures = [f"{each.value:.2f}% {metric_title(each.type)}" for each in report.metrics]
    dropped = [f"dropped after {report.samples} samples"] * trial.dropped
    return f"{trial.label}: {', '.join([*figures, f'{report.sqnr_db:.1f} dB', *dropped])}"
