"""Ranges from statistics: those of the model as it is, and those of the smoothed one."""

from dataclasses import replace

from calibrant.hardware.targets import Precision
from calibrant_workers.evaluation.seeding import seed_random_nodes
from calibrant_workers.graph.plugins import runnable_part
from calibrant_workers.search.bench import Bench, step
from calibrant_workers.search.race import race
from calibrant_workers.search.recipe import Candidate, Recipe
from calibrant_workers.stats.methods import derive_amax
from calibrant_workers.thread_pool import side_by_side

# Likeliest first, since a small budget takes only the first few.
METHODS = ("mse", "max", "percentile:99.999", "percentile:99.99", "entropy")
SMOOTHED_METHODS = ("max", "percentile:99.999", "mse")
_ENOUGH_SHARE = 1 / 8
_METHOD_SAMPLES = 8  # Tuning replaces most of their ranges, so a near thing is not worth settling.


def first_ranges(bench: Bench, precision: Precision) -> Candidate:
    """The best range method. With no search, the one that the job names."""
    statistics, method = bench.calibration.statistics if bench.calibration else {}, bench.spec.method
    if bench.imported_ranges is not None:
        recipe = Recipe(precision, "imported", bench.imported_ranges)
        best = Candidate(recipe, bench.quantizer(recipe))
    elif method == "auto" and bench.evaluation:
        # Tuning gains more than any method, so most of a small budget is kept for it.
        methods = METHODS[: max(bench.budget // 3, 1)]
        recipes = side_by_side(lambda each: Recipe.from_statistics(precision, each, statistics), methods)
        best = race(bench, recipes, patience=_METHOD_SAMPLES)
    else:
        recipe = Recipe.from_statistics(precision, METHODS[0] if method == "auto" else method, statistics)
        best = Candidate(recipe, bench.quantizer(recipe))
    bench.notes.plain_method = best.recipe.method
    return best


def recalibrate(bench: Bench, best: Candidate) -> list[Recipe]:
    """The smoothed ranges so far rest on the tuning samples alone, which may be too small a part of all."""
    recipe, quantizer, notes = best.recipe, best.quantizer, bench.notes
    if not (recipe.smoothing and bench.calibration and notes.tuning):
        return []
    is_enough = sum(notes.tuning.sizes) >= _ENOUGH_SHARE * bench.calibration.samples
    if is_enough and any(trial.passed for trial in notes.trials if not trial.dropped):
        return []
    # Another range would move a shifted tensor's zero off the grid.
    names = [name for each in quantizer.regions for name in each.tensors if name not in quantizer.shifts]
    if not names:
        return []
    _collect_smoothed(bench, best, names)
    recipes = []
    for method in SMOOTHED_METHODS:
        ranges = {name: derive_amax(each, method, recipe.precision) for name, each in notes.smoothed.items()}
        usable = {name: amax for name, amax in ranges.items() if amax}
        recipes.append(replace(recipe, method=method, ranges={**recipe.ranges, **usable}))
    return recipes


@step("recalibrate")
def _collect_smoothed(bench: Bench, best: Candidate, names: list[str]) -> None:
    assert bench.calibration is not None
    renamed = {name: best.quantizer.renamed.get(name, name) for name in names}
    seed_random_nodes(model := runnable_part(best.quantizer.model))
    statistics = bench.calibration.collect(model, list(dict.fromkeys(renamed.values())), bench.settings)
    bench.notes.smoothed = {name: statistics[read_as] for name, read_as in renamed.items()}
