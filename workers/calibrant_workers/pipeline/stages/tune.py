"""Fit smoothing, weights and biases for a group of layers, on samples of the calibration data."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import ModuleType

import numpy as np
from threadpoolctl import threadpool_limits

from calibrant.record import StoredFile
from calibrant_workers.evaluation.batches import Arrays
from calibrant_workers.inference.device import choose_device
from calibrant_workers.inference.device_arrays import array_library, cupy_obstacle
from calibrant_workers.pipeline.recipes import best_recipe, quantizer_for
from calibrant_workers.pipeline.samples import activations, stored_batches
from calibrant_workers.pipeline.state import FlowState, TuneRequest
from calibrant_workers.pipeline.task import Order, Task
from calibrant_workers.quantization.algorithms.tuning import Unit, find_units
from calibrant_workers.quantization.algorithms.watching import WatchedUnit
from calibrant_workers.quantization.fp16 import is_fp16
from calibrant_workers.quantization.grids import GRIDS
from calibrant_workers.quantization.rewriter import nodes_by_name
from calibrant_workers.resources import thread_count
from calibrant_workers.search.tuned_file import save_tuned
from calibrant_workers.search.variants import TunedPart, TuneResult, Variant, tune_unit
from calibrant_workers.thread_pool import side_by_side
from calibrant_workers.wording import listing

_ROWS = 12_288  # For each layer, over all samples.


class UnitGroup(Order):
    units: list[int]


def split(task: Task, state: FlowState) -> list[UnitGroup]:
    assert state.to_tune is not None
    return [UnitGroup(label=f"group {n}", units=units) for n, units in enumerate(state.to_tune.groups, 1)]


def run(task: Task, state: FlowState, order: UnitGroup) -> StoredFile:
    assert state.to_tune is not None
    group = _Group(task, state, state.to_tune)
    units = [group.units[number] for number in order.units]
    if choose_device(task.settings) == "cuda" and (obstacle := cupy_obstacle()):
        task.log(f"tuning on the CPU, since {obstacle}")
    with array_library(task.settings) as xp:
        too_large = group.tune(units, xp)
    if too_large and xp is not np:
        names = [layer.name for unit in too_large for layer in unit.layers]
        task.log(f"too large for the GPU, and tuned on the CPU: {listing(names)}")
        too_large = group.tune(too_large, np)
    if too_large:
        raise MemoryError

    def saved(numbered: tuple[int, Variant]) -> TunedPart:
        number, variant = numbered
        save_tuned(variant.tuned, path := task.scratch / f"tuned-{number}.safetensors")
        ranges, strengths = (dict(sorted(each.items())) for each in (variant.ranges, variant.strengths))
        return TunedPart(
            file=task.save(path.name, path), ranges=ranges, strengths=strengths, layer_db=variant.layer_db
        )

    parts = side_by_side(saved, enumerate(group.variants.values()))
    return task.save("tuned.json", TuneResult(parts=dict(zip(group.variants, parts, strict=True))))


class _Group:
    def __init__(self, task: Task, state: FlowState, request: TuneRequest) -> None:
        recipe = best_recipe(task, state)
        quantizer = quantizer_for(task, state, recipe)
        self._task, self._request = task, request
        self._model, self._grid = quantizer.model, GRIDS[recipe.precision]
        self.units = find_units(quantizer.model, quantizer.placement)
        self.variants = {name: Variant() for name in request.variants}

    def tune(self, units: list[Unit], xp: ModuleType) -> list[Unit]:
        """Return those for which the memory did not suffice."""
        task, nodes, shrink_only = self._task, nodes_by_name(self._model), is_fp16(self._model)
        rows_a_batch = -(-_ROWS // self._request.batches)
        watched: dict[int, WatchedUnit] = {}
        left = dict(enumerate(units))

        def start(number: int) -> None:
            watched[number] = WatchedUnit(units[number], nodes, rows_a_batch, xp)

        def add(seen: Arrays, number: int) -> None:
            watched[number].add(seen)

        def finish(number: int) -> None:
            if tuner := watched.pop(number).tuner(shrink_only):
                tune_unit(units[number], tuner, self.variants, self._grid)
            del left[number]
            task.progress(0.9)

        def attempt(work: Callable[[int], None], number: int) -> None:
            try:
                work(number)
            except MemoryError:
                watched.pop(number, None)

        # Each unit gets one core: the number of BLAS threads would show in the last bits.
        threads = thread_count(task.settings) if xp is np else 1  # Short calls would fight over the GIL.
        with threadpool_limits(1), ThreadPoolExecutor(threads) as pool:

            def for_each(work: Callable[[int], None], numbers: Iterable[int]) -> None:
                list(pool.map(partial(attempt, work), list(numbers)))

            # The largest first, so that no core is left with one of them at the end.
            for_each(start, sorted(left, key=lambda n: -sum(layer.size for layer in units[n].layers)))
            tensors = sorted({name for unit in units for name in unit.channels})
            batches = stored_batches(task, self._request.samples)
            for seen in activations(task, self._model, tensors, batches, xp):
                for_each(partial(add, seen), watched)
            for_each(finish, watched)
        return list(left.values())


def join(task: Task, state: FlowState, results: list[StoredFile]) -> FlowState:
    return state.replace(to_tune=None).with_search(tuned=results)
