"""Trying recipes on the evaluation samples, with early stopping for those that fall behind the leader."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from calibrant.artifacts.figures import metric_title
from calibrant_workers.evaluation.gate import checks_of
from calibrant_workers.evaluation.scoring import Comparison
from calibrant_workers.evaluation.simulation import Simulation
from calibrant_workers.inference.device import choose_device
from calibrant_workers.quantization.activation_profile import ActivationProfile
from calibrant_workers.quantization.scheme import Quantizer
from calibrant_workers.quantization.thresholds import Thresholds
from calibrant_workers.search.bench import Bench, step
from calibrant_workers.search.recipe import Candidate, Recipe, Standing, Trial
from calibrant_workers.thread_pool import array_threads, in_order


def is_behind(own: Standing, other: Standing) -> bool:
    """By more than chance, going by the samples' own figures."""
    count = len(own.sqnr_db)
    if own.rank >= other.rank or count < Thresholds.first_samples or count != len(other.sqnr_db):
        return False
    leads = np.subtract(other.sqnr_db, own.sqnr_db)
    return bool(leads.mean() > Thresholds.standard_errors * leads.std(ddof=1) / math.sqrt(count))


def drops_out(own: Standing, leader: Standing, patience: float) -> bool:
    """The leader is the likelier one, so after `patience` samples it gives way only to a clear lead."""
    if len(own.sqnr_db) < patience:
        return is_behind(own, leader)
    if own.rank[:2] != leader.rank[:2] or not own.sqnr_db:
        return own.rank <= leader.rank
    chance = Thresholds.standard_errors * Thresholds.sample_chance_db / math.sqrt(len(own.sqnr_db))
    return own.rank[2] <= leader.rank[2] + chance and not is_behind(leader, own)


def rounds(batch_sizes: list[int]) -> list[int]:
    """The number of batches between two looks at the standings. Each round is as long as all before it."""
    first = max(
        int(np.searchsorted(np.cumsum(batch_sizes), Thresholds.first_samples)) + 1, Thresholds.first_batches
    )
    lengths: list[int] = []
    while left := len(batch_sizes) - sum(lengths):
        lengths.append(min(sum(lengths) or first, left))
    return lengths


def race(bench: Bench, best: Candidate, recipes: list[Recipe]) -> Candidate:
    """Return the best of them all. Any recipe but the first needs a clear lead."""
    trials, winner = run_trials(bench, recipes, best.trial)
    bench.notes.trials += trials
    return winner or best


@step("evaluate")
def run_trials(
    bench: Bench, recipes: list[Recipe], to_beat: Trial | None
) -> tuple[list[Trial], Candidate | None]:
    """Return each one's trial, and the last that took the lead.

    FP16 is not rounded, since that is slow and seldom changes the order.
    """
    least, most = Thresholds.patience
    patience = min(max(sum(bench.samples.choosing_sizes) // 2, least), most)
    simulations, winner = _simulations(bench, recipes), None
    trials: list[Trial] = []
    for recipe in recipes:
        quantizer, simulation = next(simulations)
        trial = _against(bench, recipe, simulation, to_beat, patience if trials else None)
        if not trial.dropped:
            to_beat, winner = trial, Candidate(recipe, quantizer, trial)
        del quantizer, simulation  # Two sessions need not be in memory at once.
        trials.append(trial)
        bench.monitor.log(_in_words(trial))
    return trials, winner


@step("evaluate")
def trial_in_fp16(bench: Bench, recipe: Recipe, profile: ActivationProfile) -> Trial:
    """On all the samples that choose, as the graph would be built."""
    comparison = _comparison(bench)
    simulation = bench.simulate(bench.quantizer(recipe).fp16_graph(profile)[0])
    for batch, actual in simulation.run(bench.samples.choosing()):
        comparison.add(batch, actual)
    bench.monitor.log(_in_words(trial := _trial(bench, recipe, comparison)))
    return trial


def _against(
    bench: Bench, recipe: Recipe, simulation: Simulation, leader: Trial | None, patience: int | None
) -> Trial:
    """With no `patience`, it stays in for as long as it is not clearly behind."""
    comparison, batches = _comparison(bench), bench.samples.choosing()
    lengths = rounds(bench.samples.choosing_sizes)
    standings: list[Standing] = []
    sqnr_db: list[float] = []
    for number, length in enumerate(lengths):
        for batch, actual in simulation.run(islice(batches, length)):
            sqnr_db += comparison.add(batch, actual).sqnr_db
        trial, is_last = _trial(bench, recipe, comparison), number == len(lengths) - 1
        standings.append(Standing(trial.rank, (*sqnr_db,)))
        wait = math.inf if patience is None else 0 if is_last else patience
        if leader and (
            drops_out(standings[-1], leader.standings[number], wait)
            or (is_last and trial.rank <= leader.rank)
        ):
            return replace(trial, dropped=True)
    return replace(trial, standings=standings)


def _simulations(bench: Bench, recipes: list[Recipe]) -> Iterator[tuple[Quantizer, Simulation]]:
    def prepare(recipe: Recipe) -> tuple[Quantizer, Simulation]:
        quantizer = bench.quantizer(recipe)
        return quantizer, bench.simulate(quantizer.graph())

    # A GPU worker's cores are idle, and its sessions hold their weights in 8 bits.
    on_gpu = choose_device(bench.settings) == "cuda"
    return in_order(prepare, recipes, array_threads()) if on_gpu else map(prepare, recipes)


def _comparison(bench: Bench) -> Comparison:
    return Comparison(bench.metric_config, closely=bench.spec.quality.gates_task or bool(bench.missed))


def _trial(bench: Bench, recipe: Recipe, comparison: Comparison) -> Trial:
    report = comparison.report(recipe.precision, with_intervals=bool(bench.missed))
    checks = checks_of(report, bench.metric_config.limits)
    # A default limit on the task is seldom near, and steers only once it has been missed.
    steering = [each for each in checks if bench.spec.quality.sets_limit or each.key in bench.missed]
    return Trial(
        recipe,
        report.replace(outputs={}),
        passed=all(check.margin >= 0 for check in checks),
        is_sure=all(check.is_sure for check in checks),
        margin_db=min((check.margin for check in checks if check.is_sqnr), default=0),
        typical_db=comparison.typical_db,
        closeness=comparison.closeness([check.key for check in steering if not check.is_sqnr]),
    )


def _in_words(trial: Trial) -> str:
    report, label = trial.quality, trial.recipe.label
    if not report.measured:
        return f"{label}: no output"
    figures = [f"{each.value:.2f}% {metric_title(each.type)}" for each in report.metrics]
    dropped = [f"dropped after {report.samples} samples"] * trial.dropped
    return f"{label}: {', '.join([*figures, f'{report.sqnr_db:.1f} dB', *dropped])}"
