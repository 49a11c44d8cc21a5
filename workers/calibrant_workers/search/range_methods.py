"""Ranges from statistics: those of the model as it is, and those of the smoothed one."""

from dataclasses import replace

from calibrant.hardware.targets import Precision
from calibrant_workers.evaluation.seeding import seed_random_nodes
from calibrant_workers.graph.plugins import runnable_part
from calibrant_workers.quantization.grids import FORMATS
from calibrant_workers.quantization.thresholds import Thresholds
from calibrant_workers.search.bench import Bench, step
from calibrant_workers.search.race import run_trials
from calibrant_workers.search.recipe import Candidate, Recipe
from calibrant_workers.stats.histogram import Statistics
from calibrant_workers.stats.methods import derive_amax
from calibrant_workers.thread_pool import side_by_side


def first_ranges(bench: Bench, precision: Precision) -> Candidate:
    if not FORMATS[precision].activations:
        recipe = Recipe(precision, "nearest", {})
    elif bench.imported_ranges is not None:
        recipe = Recipe(precision, "imported", bench.imported_ranges)
    else:
        method = Thresholds.methods[0] if bench.spec.method == "auto" else bench.spec.method
        recipe = Recipe.from_statistics(precision, method, _statistics(bench))
    return Candidate(recipe, bench.quantizer(recipe))


def range_methods(bench: Bench, best: Candidate) -> list[Recipe]:
    """Where there was nothing to tune."""
    return [] if best.trial else _plain_recipes(bench, best.recipe.precision, Thresholds.methods)


def other_ranges(bench: Bench, best: Candidate) -> list[Recipe]:
    """For the tensors that are not smoothed, if the gate is still missed."""
    if not best.recipe.tuned or best.trial is None or best.trial.passed:
        return []
    untuned, *others = _plain_recipes(
        bench, best.recipe.precision, Thresholds.methods[: Thresholds.methods_after_tuning]
    )
    smoothed = {name: best.recipe.ranges[name] for name in best.recipe.smoothed}
    tuned = [replace(best.recipe, method=each.method, ranges={**each.ranges, **smoothed}) for each in others]
    return [*(each for each in tuned if each.ranges != best.recipe.ranges), untuned]


def method_for_exports(bench: Bench, best: Candidate) -> str:
    """Other tools apply exported ranges with no tuning, and there another method may be better."""
    if not (bench.spec.exports_ranges and best.recipe.tuned):
        return best.recipe.method
    _, winner = run_trials(bench, _plain_recipes(bench, best.recipe.precision, Thresholds.methods), None)
    assert winner is not None
    return winner.recipe.method


def _statistics(bench: Bench) -> Statistics:
    return bench.calibration.statistics if bench.calibration else {}


def _plain_recipes(bench: Bench, precision: Precision, methods: tuple[str, ...]) -> list[Recipe]:
    return side_by_side(lambda each: Recipe.from_statistics(precision, each, _statistics(bench)), methods)


def recalibrate(bench: Bench, best: Candidate) -> list[Recipe]:
    """The smoothed ranges so far rest on the tuning samples alone, which may be too small a part of all."""
    recipe, quantizer, notes = best.recipe, best.quantizer, bench.notes
    if not (recipe.smoothed and bench.calibration and notes.tuning):
        return []
    is_enough = sum(notes.tuning.sizes) >= Thresholds.enough_tuned_share * bench.calibration.samples
    if is_enough and best.trial and best.trial.passed:
        return []
    # Another range would move a shifted tensor's zero off the grid.
    names = [name for each in quantizer.regions for name in each.tensors if name not in quantizer.shifts]
    if not names:
        return []
    _collect_smoothed(bench, best, names)
    recipes = []
    for method in Thresholds.smoothed_methods:
        ranges = {name: derive_amax(each, method, recipe.precision) for name, each in notes.smoothed.items()}
        usable = {name: amax for name, amax in ranges.items() if amax}
        recipes.append(replace(recipe, smoothed_method=method, ranges={**recipe.ranges, **usable}))
    return recipes


@step("recalibrate")
def _collect_smoothed(bench: Bench, best: Candidate, names: list[str]) -> None:
    assert bench.calibration is not None
    renamed = {name: best.quantizer.renamed.get(name, name) for name in names}
    seed_random_nodes(model := runnable_part(best.quantizer.model))
    statistics = bench.calibration.collect(model, list(dict.fromkeys(renamed.values())), bench.settings)
    bench.notes.smoothed = {name: statistics[read_as] for name, read_as in renamed.items()}
