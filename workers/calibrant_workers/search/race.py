"""Trying recipes on the evaluation samples, with early stopping for those that fall behind the leader."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from calibrant.artifacts.figures import metric_title
from calibrant_workers.evaluation.batches import Arrays
from calibrant_workers.evaluation.gate import checks_of
from calibrant_workers.evaluation.scoring import Comparison
from calibrant_workers.evaluation.simulation import Simulation
from calibrant_workers.evaluation.switches import switchable_scales
from calibrant_workers.inference.device import choose_device
from calibrant_workers.quantization.activation_profile import ActivationProfile
from calibrant_workers.quantization.scheme import Quantizer
from calibrant_workers.search.bench import Bench, step
from calibrant_workers.search.recipe import Candidate, Recipe, Trial
from calibrant_workers.thread_pool import array_threads, in_order

_FIRST_SAMPLES = 8
_FIRST_BATCHES = 2
_STANDARD_ERRORS = 2
_CHANCE_DB = 4  # How far one sample's noise moves between graphs that are as good as each other.
_PATIENCE = 16, 64  # Half of the samples that choose, within these.

InFp16 = Callable[[Quantizer], ActivationProfile]  # Says what stays FP32, for a race with FP16 rounded.


@dataclass(frozen=True)
class Standing:
    """Of a recipe, after some of the samples."""

    rank: tuple[bool, float, float]
    sqnr_db: tuple[float, ...]  # Of each sample so far, if the outputs have a row for each.

    def is_behind(self, other: "Standing") -> bool:
        """By more than chance, going by the samples' own figures."""
        count = len(self.sqnr_db)
        if self.rank >= other.rank or count < _FIRST_SAMPLES or count != len(other.sqnr_db):
            return False
        leads = np.subtract(other.sqnr_db, self.sqnr_db)
        return bool(leads.mean() > _STANDARD_ERRORS * leads.std(ddof=1) / math.sqrt(count))

    def is_clearly_ahead(self, leader: "Standing") -> bool:
        if self.rank[:2] != leader.rank[:2] or not self.sqnr_db:
            return self.rank > leader.rank
        chance = _STANDARD_ERRORS * _CHANCE_DB / math.sqrt(len(self.sqnr_db))
        return self.rank[2] > leader.rank[2] + chance or leader.is_behind(self)

    def drops_out(self, leader: "Standing", patience: float) -> bool:
        """The leader is the likelier one, so after `patience` samples it gives way only to a clear lead."""
        return not self.is_clearly_ahead(leader) if len(self.sqnr_db) >= patience else self.is_behind(leader)


def rounds(batch_sizes: list[int]) -> list[int]:
    """The number of batches between two looks at the standings. Each round is as long as all before it."""
    first = max(int(np.searchsorted(np.cumsum(batch_sizes), _FIRST_SAMPLES)) + 1, _FIRST_BATCHES)
    lengths: list[int] = []
    while left := len(batch_sizes) - sum(lengths):
        lengths.append(min(sum(lengths) or first, left))
    return lengths


def race(
    bench: Bench,
    recipes: list[Recipe],
    best: Candidate | None = None,
    patience: float | None = None,
    in_fp16: InFp16 | None = None,
) -> Candidate:
    """Return the best of all so far. Rounding to FP16 is slow and seldom changes the order."""
    usual = min(max(sum(bench.samples.choosing_sizes) // 2, _PATIENCE[0]), _PATIENCE[1])
    trials, leader = evaluate(bench, recipes, patience or usual, in_fp16)
    bench.notes.trials += trials
    winner = max((each for each in bench.notes.trials if not each.dropped), key=lambda each: each.rank)
    known = next((each for each in (best, leader) if each and each.trial is winner), None)
    return known or Candidate(winner.recipe, bench.quantizer(winner.recipe), winner)


@step("evaluate")
def evaluate(
    bench: Bench, recipes: list[Recipe], patience: float, in_fp16: InFp16 | None
) -> tuple[list[Trial], Candidate | None]:
    """Return each one's trial, and the leader if it had a quantizer of its own."""
    lengths, simulations = rounds(bench.samples.choosing_sizes), _simulations(bench, recipes, in_fp16)
    trials: list[Trial] = []
    leading: list[Standing] = []
    leader = None
    for recipe in recipes:
        quantizer, simulation, switches = next(simulations)
        comparison = Comparison(
            bench.metric_config, closely=bench.spec.quality.gates_task or bool(bench.missed)
        )
        batches = bench.samples.choosing()
        standings: list[Standing] = []
        sqnr_db: list[float] = []
        for number, length in enumerate(lengths):
            for batch, actual in simulation.run(islice(batches, length), switches):
                sqnr_db += comparison.add(batch, actual).sqnr_db
            if (is_last := number == len(lengths) - 1) or len(recipes) > 1:
                trial = _trial(bench, recipe, comparison)
                standings.append(Standing(trial.rank, (*sqnr_db,)))
            if leading and standings[number].drops_out(leading[number], 0 if is_last else patience):
                trial = replace(trial, dropped=True)
                break
        else:
            leading, leader = standings, Candidate(recipe, quantizer, trial) if quantizer else None
        del quantizer, simulation  # Two sessions need not be in memory at once.
        trials.append(trial)
        bench.monitor.log(_in_words(trial))
    return trials, leader


def _simulations(
    bench: Bench, recipes: list[Recipe], in_fp16: InFp16 | None
) -> Iterator[tuple[Quantizer | None, Simulation, Arrays]]:
    if not in_fp16 and len(recipes) > 1 and all(map(recipes[0].differs_in_scales, recipes)):
        model, scales_for = switchable_scales(bench.quantizer(recipes[0]))
        simulation = bench.simulate(model)
        del model
        yield from ((None, simulation, scales_for(recipe.ranges)) for recipe in recipes)
        return

    def prepare(recipe: Recipe) -> tuple[Quantizer, Simulation, Arrays]:
        quantizer = bench.quantizer(recipe)
        model = quantizer.fp16_graph(in_fp16(quantizer))[0] if in_fp16 else quantizer.graph()
        return quantizer, bench.simulate(model), {}

    # A GPU worker's cores are idle, and its sessions hold their weights in 8 bits.
    on_gpu = choose_device(bench.settings) == "cuda"
    yield from in_order(prepare, recipes, array_threads()) if on_gpu else map(prepare, recipes)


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
        closeness=comparison.closeness([check.key for check in steering if not check.is_sqnr]),
    )


def _in_words(trial: Trial) -> str:
    report, label = trial.quality, trial.recipe.label
    if not report.measured:
        return f"{label}: no output"
    figures = [f"{each.value:.2f}% {metric_title(each.type)}" for each in report.metrics]
    dropped = [f"dropped after {report.samples} samples"] * trial.dropped
    return f"{label}: {', '.join([*figures, f'{report.sqnr_db:.1f} dB', *dropped])}"
