"""SmoothQuant and GPTQ: fitting smoothing, weights and biases to samples of the calibration data."""

import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from types import ModuleType

import numpy as np
from threadpoolctl import threadpool_limits

from calibrant.system.settings import MIB
from calibrant_workers.arrays import on_host
from calibrant_workers.evaluation.batches import (
    DEFAULT_BYTES,
    Arrays,
    StoredBatches,
    fitting,
    take,
    write_batches,
)
from calibrant_workers.inference.device import choose_device
from calibrant_workers.inference.device_arrays import array_library, cupy_obstacle
from calibrant_workers.quantization.algorithms.observations import covariance_bytes
from calibrant_workers.quantization.algorithms.smoothing import Rescaling
from calibrant_workers.quantization.algorithms.tuning import Tuner, Unit, find_units
from calibrant_workers.quantization.algorithms.watching import WatchedUnit
from calibrant_workers.quantization.fp16 import is_fp16
from calibrant_workers.quantization.grids import INT8, Grid
from calibrant_workers.quantization.rewriter import nodes_by_name
from calibrant_workers.quantization.scheme import Quantizer, TunedLayer
from calibrant_workers.quantization.thresholds import Thresholds
from calibrant_workers.resources import thread_count
from calibrant_workers.search.bench import Bench, CalibrationSet, step
from calibrant_workers.search.forward_pass import Run, forward_pass
from calibrant_workers.search.recipe import Candidate, Recipe
from calibrant_workers.search.tuned_file import Tuned, save_tuned
from calibrant_workers.wording import listing

_GROUP_BYTES = {"cpu": 512 * MIB, "cuda": 2048 * MIB}
_STORED_ROWS = 256
_SMALL_BYTES = 16 * MIB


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
    quantizer, device, recipe = best.quantizer, choose_device(bench.settings), best.recipe
    groups = _groups(find_units(quantizer.model, quantizer.placement), _GROUP_BYTES[device])
    if not groups or bench.calibration is None:
        return []
    bench.notes.tuning = samples = _draw(bench, bench.calibration)
    if device == "cuda" and (obstacle := cupy_obstacle()):
        bench.monitor.log(f"tuning on the CPU, since {obstacle}")
    unsmoothed = []
    tensors = [sorted({name for unit in units for name in unit.channels}) for units in groups]
    for number, run in enumerate(forward_pass(bench, quantizer.model, tensors, samples)):
        tuning = Tuning()
        with array_library(bench.settings) as xp:
            too_large = _tune(bench, quantizer, groups[number], run, tuning, xp)
        if too_large and xp is not np:
            layers = [layer.name for unit in too_large for layer in unit.layers]
            bench.monitor.log(f"too large for the GPU, and tuned on the CPU: {listing(layers)}")
            too_large = _tune(bench, quantizer, too_large, run, tuning, np)
        if too_large:
            raise MemoryError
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
    bench.notes.unsmoothed = tuple(unsmoothed)
    return [recipe]


def _draw(bench: Bench, calibration: CalibrationSet) -> StoredBatches:
    """A large sample, such as a picture, gives each layer many rows, so fewer of those will do."""
    first, path = next(calibration.draw(1)), bench.scratch / "tuning.batches"
    least, most = Thresholds.tuning_samples
    share = math.ceil(calibration.samples * Thresholds.enough_tuned_share)
    enough = min(max(fitting(first, most, _SMALL_BYTES), least, share), most)
    count = fitting(first, bench.spec.search.samples or enough, DEFAULT_BYTES)
    sizes = write_batches(path, take(calibration.draw(count), count, 2 * DEFAULT_BYTES))
    return StoredBatches(path, sizes, bench.monitor.progress)


def _groups(units: list[Unit], group_bytes: int) -> list[list[Unit]]:
    """A group is tuned at once. A unit's covariances stay in memory until its codes replace them."""
    groups: list[list[Unit]] = []
    room = 0
    for unit in units:
        codes = 2 * sum(layer.size for layer in unit.layers)
        needed = max(sum(map(covariance_bytes, unit.distinct_readers)), codes)
        if needed > room or not groups:
            groups.append([])
            room = group_bytes
        groups[-1].append(unit)
        room -= needed
    return groups


def _tune(
    bench: Bench, quantizer: Quantizer, units: list[Unit], run: Run, tuning: Tuning, xp: ModuleType
) -> list[Unit]:
    """Return the units for which the memory did not suffice."""
    nodes, shrink_only = nodes_by_name(quantizer.model), is_fp16(quantizer.model)
    assert bench.notes.tuning is not None
    rows_a_batch = -(-Thresholds.tuning_rows // len(bench.notes.tuning.sizes))
    watched: dict[int, WatchedUnit] = {}
    left = dict(enumerate(units))

    def start(number: int) -> None:
        watched[number] = WatchedUnit(units[number], nodes, rows_a_batch, xp)

    def add(seen: Arrays, number: int) -> None:
        watched[number].add(seen)

    def finish(number: int) -> None:
        if tuner := watched.pop(number).tuner(shrink_only):
            tune_unit(units[number], tuner, tuning, quantizer.grid)
        del left[number]
        bench.monitor.progress(0.9)

    def attempt(work: Callable[[int], None], number: int) -> None:
        try:
            work(number)
        except MemoryError:
            watched.pop(number, None)

    # Each unit gets one core: the number of BLAS threads would show in the last bits.
    threads = thread_count(bench.settings) if xp is np else 1  # Short calls would fight over the GIL.
    with threadpool_limits(1), ThreadPoolExecutor(threads) as pool:

        def for_each(work: Callable[[int], None], numbers: Iterable[int]) -> None:
            list(pool.map(partial(attempt, work), list(numbers)))

        # The largest first, so that no core is left with one of them at the end.
        for_each(start, sorted(left, key=lambda n: -sum(layer.size for layer in units[n].layers)))
        for seen in run(xp):
            for_each(partial(add, seen), watched)
        for_each(finish, watched)
    return list(left.values())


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
