"""Measure what each layer costs: the output's quality with that layer alone quantized."""

from dataclasses import replace

import numpy as np

from calibrant.record import Record
from calibrant_workers.evaluation.batches import take
from calibrant_workers.evaluation.noise import DB_LIMIT
from calibrant_workers.evaluation.scoring import Comparison
from calibrant_workers.evaluation.simulation import SwitchedSimulation
from calibrant_workers.evaluation.switches import switchable_graph
from calibrant_workers.pipeline.recipes import best_recipe, quantizer_for
from calibrant_workers.pipeline.samples import reference_batches, yardstick
from calibrant_workers.pipeline.state import FlowState
from calibrant_workers.pipeline.task import Order, Task
from calibrant_workers.search.recipe import Recipe

_LAYERS_A_TASK = 14
_VALUES_A_SAMPLE = 250


class LayerGroup(Order):
    layers: list[str]


class Sensitivity(Record):
    sqnr_db: dict[str, float]  # By layer.
    closeness: dict[str, float]  # In what the missed figures rest on, or else the same.


def split(task: Task, state: FlowState) -> list[LayerGroup]:
    assert state.to_rank is not None
    names = state.to_rank.layers
    groups = [names[start : start + _LAYERS_A_TASK] for start in range(0, len(names), _LAYERS_A_TASK)]
    return [LayerGroup(label=group[0], layers=group) for group in groups]


def run(task: Task, state: FlowState, order: LayerGroup) -> Sensitivity:
    assert state.to_rank is not None
    request = state.to_rank
    recipe = task.load(request.recipe, Recipe) if request.recipe else best_recipe(task, state)
    quantizer = quantizer_for(task, state, recipe)
    layers = [layer for layer in quantizer.placement.layers if layer.name in order.layers]
    model, switches = switchable_graph(quantizer, layers)
    simulation = SwitchedSimulation(model, switches.values(), task.scratch, task.settings)
    positions = [{switch: np.array(switch == on) for switch in switches.values()} for on in switches.values()]
    measures = yardstick(task, state)
    if not state.search.missed:  # Then only the noise ranks them.
        measures = replace(measures, metrics=[])
    comparisons, samples, values = {name: Comparison(measures, closely=True) for name in switches}, 0, 0
    for batch in take(reference_batches(task, state, "choosing"), request.samples, None):
        # A ratio rests on the number of output values behind it, so wide outputs need few samples.
        if samples >= request.least_samples and values >= request.samples * _VALUES_A_SAMPLE:
            break
        samples, values = samples + batch.samples, values + min(each.size for each in batch.outputs.values())
        for comparison, actual in zip(
            comparisons.values(), simulation.run_each(batch, positions), strict=True
        ):
            comparison.add(batch, actual)
    sqnr_db = {name: DB_LIMIT if (db := each.sqnr_db) is None else db for name, each in comparisons.items()}
    closeness = {name: each.closeness(state.search.missed) for name, each in comparisons.items()}
    return Sensitivity(
        sqnr_db=sqnr_db, closeness={n: sqnr_db[n] if db is None else db for n, db in closeness.items()}
    )


def join(task: Task, state: FlowState, results: list[Sensitivity]) -> FlowState:
    assert state.to_rank is not None
    results = [Sensitivity(sqnr_db=state.to_rank.known, closeness=state.to_rank.known), *results]
    worst_first = sorted(
        (each.closeness[name], db, name) for each in results for name, db in each.sqnr_db.items()
    )
    return state.replace(to_rank=None).with_search(sensitivity={name: db for _, db, name in worst_first})
