"""Tuning a unit of layers under each variant of smoothing, and the recipes that come of it."""

import math
from dataclasses import dataclass, field

from calibrant.record import Record, StoredFile
from calibrant_workers.arrays import on_host
from calibrant_workers.quantization.algorithms.observations import covariance_bytes
from calibrant_workers.quantization.algorithms.tuning import Choice, Tuner, Unit
from calibrant_workers.quantization.grids import INT8, Grid
from calibrant_workers.quantization.scheme import TunedLayer
from calibrant_workers.search.recipe import Recipe
from calibrant_workers.search.tuned_file import Tuned

UNSMOOTHED, PER_LAYER = "none", "per layer"
VARIANTS = (PER_LAYER, "0.8", UNSMOOTHED, "0.6")  # Likeliest first. A number is every layer's strength.
SAMPLE_MAX = "sample max"  # The method of a smoothed recipe's ranges.
_STORED_ROWS = 256


class TunedPart(Record):
    file: StoredFile
    ranges: dict[str, float]  # Of the smoothed tensors, on the tuning samples.
    strengths: dict[str, float]
    layer_db: dict[str, float]


class TuneResult(Record):
    parts: dict[str, TunedPart]  # By variant.


def group_units(units: list[Unit], group_bytes: int) -> list[list[int]]:
    """A group is tuned at once. A unit's covariances stay in memory until its codes replace them."""
    groups: list[list[int]] = []
    room = 0
    for number, unit in enumerate(units):
        codes = len(VARIANTS) * sum(layer.size for layer in unit.layers)
        needed = max(sum(map(covariance_bytes, unit.distinct_readers)), codes)
        if needed > room or not groups:
            groups.append([])
            room = group_bytes
        groups[-1].append(number)
        room -= needed
    return groups


@dataclass
class Variant:
    tuned: Tuned = field(default_factory=Tuned)
    ranges: dict[str, float] = field(default_factory=dict)
    strengths: dict[str, float] = field(default_factory=dict)
    layer_db: dict[str, float] = field(default_factory=dict)


def tune_unit(unit: Unit, tuner: Tuner, variants: dict[str, Variant], grid: Grid) -> None:
    """Add the unit's part to each variant."""
    rows = {layer.input: on_host(tuner.rows[layer.input][:_STORED_ROWS]) for layer in unit.layers}
    by_choice: dict[Choice | None, dict[str, TunedLayer]] = {}
    for name, variant in variants.items():
        choice = None if name == UNSMOOTHED else tuner.choose(None if name == PER_LAYER else float(name))
        rescaling, ranges = tuner.fit(choice)
        if choice and unit.region:
            variant.tuned.rescalings[unit.region.name] = rescaling
            variant.strengths[unit.region.name] = choice[0]
            variant.ranges.update(ranges)
        if choice not in by_choice:
            weights = tuner.weights(rescaling, grid)
            seen = {tensor: rescaling.of(tensor)(each) for tensor, each in rows.items()}
            by_choice[choice] = {
                layer.name: TunedLayer(*weights[layer.name], seen[layer.input]) for layer in unit.layers
            }
        variant.tuned.layers.update(by_choice[choice])
        if grid is INT8:
            variant.layer_db.update({n: db for n, db in tuner.layer_db(choice).items() if math.isfinite(db)})


def tuned_recipes(plain: Recipe, results: list[TuneResult]) -> list[Recipe]:
    """One for each variant that smooths differently."""
    recipes: dict[str, Recipe] = {}
    for variant in results[0].parts:
        parts = [result.parts[variant] for result in results]
        strengths = {name: strength for part in parts for name, strength in part.strengths.items()}
        layer_db = {name: round(db, 1) for part in parts for name, db in part.layer_db.items()}
        recipe = plain.replace(tuned=[part.file for part in parts], layer_db=layer_db)
        if strengths:
            ranges = plain.ranges | {name: amax for p in parts for name, amax in p.ranges.items() if amax > 0}
            recipe = recipe.replace(method=SAMPLE_MAX, ranges=ranges, smoothing=variant, strengths=strengths)
        recipes.setdefault(repr(strengths), recipe)
    return list(recipes.values())
