"""Calibrating the optional pairs, and choosing those that together cost little quality."""

from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from operator import methodcaller

import numpy as np

from calibrant_workers.arrays import Array
from calibrant_workers.evaluation.batches import DEFAULT_BYTES, fitting
from calibrant_workers.evaluation.switches import switchable_pairs
from calibrant_workers.inference.device_arrays import array_library
from calibrant_workers.quantization.optional_pairs import OptionalPairs
from calibrant_workers.quantization.scheme import Quantizer
from calibrant_workers.quantization.thresholds import Thresholds
from calibrant_workers.search.bench import Bench
from calibrant_workers.search.measuring import NoisePowers, noise_batches
from calibrant_workers.thread_pool import side_by_side

_WATCHED_SAMPLES = 128


def choose_optional_qdq(
    bench: Bench, quantizer: Quantizer, groups: Sequence[OptionalPairs], standard: Sequence[list[float]]
) -> list[OptionalPairs]:
    """They are measured in the float model, where no other rounding blurs them.

    `standard` has the NoisePowers of the graph without them. Unless all are affordable, each is tried alone
    on a quarter of the samples, and the cheapest on all.
    """
    if not groups or bench.calibration is None or not standard:
        return []
    draw = bench.calibration.draw
    batches = draw(fitting(next(draw(1)), _WATCHED_SAMPLES, DEFAULT_BYTES // 4))
    watched = sorted({name for each in groups for name in each.watched})
    with array_library(bench.settings) as xp:
        for seen in bench.activations(quantizer.model, watched, batches, xp):
            side_by_side(methodcaller("watch", seen), groups)
    if not (usable := [group for group in groups if group.is_usable]):
        return []

    samples = noise_batches(bench)
    model, switches = switchable_pairs(quantizer, usable)
    simulation = bench.simulate(model)

    def costs_so_far(chosen: Collection[int], *counts: int) -> Iterator[Array]:
        """As shares of the budget, after each of these numbers of batches."""
        noise = NoisePowers(bench)
        positions = {switch: np.array(number in chosen) for number, switch in enumerate(switches)}
        for start, stop in pairwise([0, *counts]):
            for batch, actual in simulation.run(samples[start:stop], positions):
                bench.monitor.progress(0.5)
                noise.add(batch, actual)
            yield np.divide(noise.powers, standard[stop - 1]) / (10 ** (Thresholds.optional_qdq_db / 10) - 1)

    few = next((n for n in range(-(-len(samples) // 4), len(samples)) if standard[n - 1]), len(samples))
    if all(each.max(initial=0) <= 1 for each in costs_so_far(range(len(usable)), few, len(samples))):
        return usable
    costs = np.array([next(costs_so_far([number], few)) for number in range(len(usable))])
    cheapest = np.argsort(costs.max(1, initial=0), kind="stable").tolist()
    spent, allowed = costs[cheapest].cumsum(0).max(1, initial=0), Thresholds.optional_qdq_slack
    while count := np.count_nonzero(spent < allowed):
        if (together := next(costs_so_far(cheapest[:count], len(samples))).max(initial=0)) <= 1:
            break
        allowed = spent[count - 1] / together
    return [usable[number] for number in cheapest[:count]]
