"""SmoothQuant and GPTQ: fitting smoothing, weights and biases to samples of the calibration data."""

import math
from dataclasses import dataclass, field, replace
from types import ModuleType

from calibrant.system.settings import MIB
from calibrant_workers.arrays import on_host
from calibrant_workers.inference.device import choose_device
from calibrant_workers.quantization.algorithms.observations import covariance_bytes
from calibrant_workers.quantization.algorithms.smoothing import Rescaling
from calibrant_workers.quantization.algorithms.tuning import Tuner, Unit, find_units
from calibrant_workers.quantization.algorithms.watching import WatchedUnit
from calibrant_workers.quantization.fp16 import is_fp16
from calibrant_workers.quantization.grids import INT8, Grid
from calibrant_workers.quantization.rewriter import nodes_by_name
from calibrant_workers.quantization.scheme import TunedLayer
from calibrant_workers.search.bench import Bench, step
from calibrant_workers.search.recipe import Candidate, Recipe
from calibrant_workers.search.tuned_file import Tuned, save_tuned
from calibrant_workers.search.tuning_pass import draw_tuning_samples, in_groups, tuning_pass

_GROUP_BYTES = {"cpu": 512 * MIB, "cuda": 2048 * MIB}
_STORED_ROWS = 256


@dataclass
class Tuning:
    """What a group of layers gives."""

    smoothed: Tuned = field(default_factory=Tuned)
    unsmoothed: Tuned = field(default_factory=Tuned)  # For a builder that does without smoothing's own nodes.
    ranges: dict[str, float] = field(default_factory=dict)  # Of the smoothed tensors, on the tuning samples.
    strengths: dict[str, float] = field(default_factory=dict)
    layer_db: dict[str, float] = field(default_factory=dict)


@step("tune")
def smooth_quant_and_gptq(bench: Bench, best: Candidate) -> list[Recipe]:
    quantizer, recipe = best.quantizer, best.recipe
    units = find_units(quantizer.model, quantizer.placement)
    if not units or bench.calibration is None:
        return []
    nodes, shrink_only = nodes_by_name(quantizer.model), is_fp16(quantizer.model)
    batches = len(draw_tuning_samples(bench).sizes)
    tuning, unsmoothed = Tuning(), []

    def watch(unit: Unit, xp: ModuleType) -> WatchedUnit:
        return WatchedUnit(unit, nodes, -(-unit.wanted_rows // batches), xp)

    def finish(unit: Unit, watched: WatchedUnit) -> None:
        if tuner := watched.tuner(shrink_only):
            tune_unit(unit, tuner, tuning, quantizer.grid)

    groups = in_groups(units, _unit_bytes, _GROUP_BYTES[choose_device(bench.settings)])
    for number in tuning_pass(bench, quantizer.model, groups, watch, finish):
        save_tuned(tuning.smoothed, path := bench.scratch / f"tuned-{number}.safetensors")
        recipe = replace(
            recipe,
            tuned=(*recipe.tuned, path),
            ranges={**recipe.ranges, **tuning.ranges},
            smoothed=(*recipe.smoothed, *sorted(tuning.ranges)),
            strengths={**recipe.strengths, **tuning.strengths},
            layer_db={**recipe.layer_db, **tuning.layer_db},
        )
        unsmoothed.append(bench.scratch / f"unsmoothed-{number}.safetensors")
        save_tuned(tuning.unsmoothed, unsmoothed[-1])
        tuning = Tuning()
    bench.notes.unsmoothed = tuple(unsmoothed)
    return [recipe]


def _unit_bytes(unit: Unit) -> int:
    """Its covariances stay in memory until its codes replace them."""
    return max(
        sum(map(covariance_bytes, unit.distinct_readers)), 2 * sum(layer.size for layer in unit.layers)
    )


def tune_unit(unit: Unit, tuner: Tuner, tuning: Tuning, grid: Grid) -> None:
    """Add the unit's part."""

    def layers_after(rescaling: Rescaling) -> dict[str, TunedLayer]:
        weights = tuner.weights(rescaling, grid)
        rows = {layer.input: on_host(tuner.rows[layer.input][:_STORED_ROWS]) for layer in unit.layers}
        seen = {tensor: rescaling.of(tensor)(each) for tensor, each in rows.items()}
        return {layer.name: TunedLayer(*weights[layer.name], seen[layer.input]) for layer in unit.layers}

    # FP8 is as precise for a quiet channel as for a loud one, so it has no use for smoothing.
    choice = tuner.choose() if grid is INT8 else None
    rescaling, ranges = tuner.fit(choice)
    tuning.smoothed.layers.update(layers_after(rescaling))
    if grid is INT8:
        tuning.layer_db.update(
            {n: round(db, 1) for n, db in tuner.layer_db(choice).items() if math.isfinite(db)}
        )
    if choice and (region := unit.region):
        tuning.smoothed.rescalings[region.name], tuning.strengths[region.name] = rescaling, choice[0]
        tuning.ranges.update({tensor: amax for tensor, amax in ranges.items() if amax > 0})
        if not region.folds:
            tuning.unsmoothed.layers.update(layers_after(tuner.fit(None)[0]))
