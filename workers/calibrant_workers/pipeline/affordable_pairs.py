"""Calibrating the optional pairs, and choosing those that together cost little quality."""

from collections.abc import Collection, Sequence
from functools import partial
from operator import methodcaller

import numpy as np

from calibrant_workers.evaluation.batches import DEFAULT_BYTES
from calibrant_workers.evaluation.simulation import Simulation, save_simulated
from calibrant_workers.evaluation.switches import switchable_pairs
from calibrant_workers.inference.device_arrays import array_library
from calibrant_workers.pipeline.samples import activations, fitting, read_shards
from calibrant_workers.pipeline.standard_noise import NoisePowers, measured_batches
from calibrant_workers.pipeline.state import FlowState
from calibrant_workers.pipeline.task import Task
from calibrant_workers.quantization.optional_pairs import OptionalPairs
from calibrant_workers.quantization.rewriter import Array
from calibrant_workers.quantization.scheme import Quantizer
from calibrant_workers.thread_pool import side_by_side

_BUDGET_DB = 0.7  # For all of them together.
_WATCHED_SAMPLES = 128
_SLACK = 1.5  # Since few samples may overrate a cost.


def affordable(
    task: Task, state: FlowState, quantizer: Quantizer, groups: Sequence[OptionalPairs]
) -> list[OptionalPairs]:
    """They are measured in the float model, where no other rounding blurs them.

    Unless all are affordable, each is tried alone on a quarter of the samples, and the cheapest on all.
    """
    assert state.to_adapt is not None
    standard = state.to_adapt.noise
    if not groups or state.calibration is None or not standard:
        return []
    draw = partial(read_shards, task, state, state.calibration)
    batches = draw(fitting(draw(1), _WATCHED_SAMPLES, DEFAULT_BYTES // 4))
    watched = sorted({name for each in groups for name in each.watched})
    with array_library(task.settings) as xp:
        for seen in activations(task, quantizer.model, watched, batches, xp):
            side_by_side(methodcaller("watch", seen), groups)
    if not (usable := [group for group in groups if group.is_usable]):
        return []

    samples = measured_batches(task, state)
    model, switches = switchable_pairs(quantizer, usable)
    simulation = Simulation(save_simulated(model, task.scratch), task.settings)

    def cost(chosen: Collection[int], count: int) -> Array:
        """As a share of the budget, on so many batches."""
        noise = NoisePowers(task, state)
        positions = {switch: np.array(number in chosen) for number, switch in enumerate(switches)}
        for batch, actual in simulation.run(samples[:count], positions):
            task.progress(0.5)
            noise.add(batch, actual)
        return np.asarray(np.divide(noise.powers, standard[count - 1]) / (10 ** (_BUDGET_DB / 10) - 1))

    few = next((n for n in range(-(-len(samples) // 4), len(samples)) if standard[n - 1]), len(samples))
    if all(cost(range(len(usable)), count).max(initial=0) <= 1 for count in (few, len(samples))):
        return usable
    costs = np.array([cost([number], few) for number in range(len(usable))])
    cheapest = np.argsort(costs.max(1, initial=0), kind="stable").tolist()
    spent, allowed = costs[cheapest].cumsum(0).max(1, initial=0), _SLACK
    while count := np.count_nonzero(spent < allowed):
        if (together := cost(cheapest[:count], len(samples)).max(initial=0)) <= 1:
            break
        allowed = spent[count - 1] / together
    return [usable[number] for number in cheapest[:count]]
