"""Showing calibration samples to the layers a group at a time, so that memory does not follow the model."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import ModuleType
from typing import Protocol, TypeVar

import numpy as np
import onnx_ir as ir
from threadpoolctl import threadpool_limits

from calibrant.system.settings import MIB
from calibrant_workers.arrays import Arrays
from calibrant_workers.evaluation.batches import DEFAULT_BYTES, StoredBatches, fitting, take, write_batches
from calibrant_workers.inference.device import choose_device
from calibrant_workers.inference.device_arrays import array_library, cupy_obstacle
from calibrant_workers.quantization.algorithms.tuning import Unit
from calibrant_workers.quantization.layers import find_layers
from calibrant_workers.quantization.thresholds import Thresholds
from calibrant_workers.resources import thread_count
from calibrant_workers.search.bench import Bench
from calibrant_workers.search.forward_pass import Run, forward_pass
from calibrant_workers.wording import listing


class Watcher(Protocol):
    def add(self, activations: Arrays) -> None: ...


Watched = TypeVar("Watched", bound=Watcher)


def draw_tuning_samples(bench: Bench, sized_on: int = 1) -> StoredBatches:
    """A large sample, such as a picture, gives each layer many rows, so fewer of those will do.

    The size is that of the smallest of `sized_on` samples.
    """
    calibration = bench.calibration
    assert calibration is not None
    first = min(calibration.draw(sized_on), key=lambda batch: batch.size / batch.rows)
    path = bench.scratch / "tuning.batches"
    (least, most), layers = Thresholds.tuning_samples, find_layers(bench.model)
    if 2 * sum(layer.op == "Conv" for layer in layers) > len(layers):
        least = Thresholds.least_convolved_samples
    share = math.ceil(calibration.samples * Thresholds.enough_tuned_share)
    enough = min(max(fitting(first, most, Thresholds.tuning_mib * MIB), least, share), most)
    count = fitting(first, bench.spec.search.samples or enough, DEFAULT_BYTES)
    sizes = write_batches(path, take(calibration.draw(count), count, 2 * DEFAULT_BYTES))
    bench.notes.tuning = StoredBatches(path, sizes, bench.monitor.progress)
    return bench.notes.tuning


def in_groups(units: list[Unit], unit_bytes: Callable[[Unit], int], group_bytes: int) -> list[list[Unit]]:
    groups: list[list[Unit]] = []
    room = 0
    for unit in units:
        if (needed := unit_bytes(unit)) > room or not groups:
            groups.append([])
            room = group_bytes
        groups[-1].append(unit)
        room -= needed
    return groups


def tuning_pass(
    bench: Bench,
    model: ir.Model,
    groups: list[list[Unit]],
    watch: Callable[[Unit, ModuleType], Watched],
    finish: Callable[[Unit, Watched], None],
) -> Iterator[int]:
    """Give each group's number once its units have watched the tuning samples, and are finished."""
    assert bench.notes.tuning is not None
    if choose_device(bench.settings) == "cuda" and (obstacle := cupy_obstacle()):
        bench.monitor.log(f"tuning on the CPU, since {obstacle}")
    tensors = [sorted({name for unit in units for name in unit.channels}) for units in groups]
    for number, run in enumerate(forward_pass(bench, model, tensors, bench.notes.tuning)):
        with array_library(bench.settings) as xp:
            too_large = _tune(bench, groups[number], run, watch, finish, xp)
        if too_large and xp is not np:
            layers = [layer.name for unit in too_large for layer in unit.layers]
            bench.monitor.log(f"too large for the GPU, and tuned on the CPU: {listing(layers)}")
            too_large = _tune(bench, too_large, run, watch, finish, np)
        if too_large:
            raise MemoryError
        yield number


def _tune(
    bench: Bench,
    units: list[Unit],
    run: Run,
    watch: Callable[[Unit, ModuleType], Watched],
    finish: Callable[[Unit, Watched], None],
    xp: ModuleType,
) -> list[Unit]:
    """Return the units for which the memory did not suffice."""
    watched: dict[int, Watched] = {}
    left = dict(enumerate(units))

    def start(number: int) -> None:
        watched[number] = watch(units[number], xp)

    def add(seen: Arrays, number: int) -> None:
        watched[number].add(seen)

    def end(number: int) -> None:
        finish(units[number], watched.pop(number))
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
            seen.clear()  # Before another batch starts.
        for_each(end, watched)
    return list(left.values())
