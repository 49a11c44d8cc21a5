"""Fit smoothing, weights and biases for a group of layers, on samples of the calibration data."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, pairwise

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from threadpoolctl import threadpool_limits

from calibrant.jobs.steps import Outcome
from calibrant.record import Record, StoredFile
from calibrant_workers.graph.files import save_model
from calibrant_workers.inference.session import open_session
from calibrant_workers.quantization.editing import Array, nodes_by_name
from calibrant_workers.quantization.fp16 import is_fp16
from calibrant_workers.quantization.grids import GRIDS
from calibrant_workers.quantization.matrices import input_rows
from calibrant_workers.quantization.observations import Channels, Moments, covariance_bytes
from calibrant_workers.quantization.scheme import TunedLayer
from calibrant_workers.quantization.tuning import Tuner, Unit, find_units
from calibrant_workers.search.recipe import Recipe
from calibrant_workers.search.tuned_file import Tuned, save_tuned
from calibrant_workers.stages.evaluation_set import read_batches
from calibrant_workers.stages.state import JobState
from calibrant_workers.stages.task import Task

UNSMOOTHED, PER_LAYER = "none", "per layer"
_GROUP_BYTES = 256 * 2**20
_ROWS = 12_288  # For each layer, over all samples.
_STORED_ROWS = 256


class TuneOrder(Record):
    recipe: StoredFile
    samples: StoredFile
    batches: int
    units: list[int]
    variants: list[str]  # UNSMOOTHED, PER_LAYER, or one strength for every layer.


class TunedPart(Record):
    file: StoredFile
    ranges: dict[str, float]  # Of the smoothed tensors, on the tuning samples.
    strengths: dict[str, float]


class TuneResult(Record):
    parts: dict[str, TunedPart]  # By variant.


def group_units(units: list[Unit]) -> list[list[int]]:
    """Each group is one task, and holds its layers' covariances and codes in memory."""
    groups: list[list[int]] = []
    room = 0
    for number, unit in enumerate(units):
        needed = sum(covariance_bytes(layer) + 8 * layer.size for layer in unit.layers)
        if needed > room or not groups:
            groups.append([])
            room = _GROUP_BYTES
        groups[-1].append(number)
        room -= needed
    return groups


def run(task: Task) -> Outcome:
    # NumPy's and SciPy's BLAS threads spin against each other, and their number would show in the last bits.
    with threadpool_limits(1):
        return _tune(task)


def _tune(task: Task) -> Outcome:
    state, order = JobState.of(task), TuneOrder.model_validate(task.payload)
    recipe = task.load(order.recipe, Recipe)
    quantizer, grid = recipe.quantizer(task, state), GRIDS[recipe.precision]
    model, every_unit = quantizer.model, find_units(quantizer.model, quantizer.placement)
    units = [every_unit[number] for number in order.units]
    channels, moments = _observe(task, model, units, order)

    tuned = {variant: Tuned() for variant in order.variants}
    ranges: dict[str, dict[str, float]] = {variant: {} for variant in order.variants}
    strengths: dict[str, dict[str, float]] = {variant: {} for variant in order.variants}
    for unit, seen in zip(units, channels, strict=True):
        task.progress(0.9)
        own = {layer.name: moments.pop(layer.name) for layer in unit.layers}
        if not all(len(each.rows) for each in seen.values()) or not all(each.rows for each in own.values()):
            continue
        tuner = Tuner(unit, nodes_by_name(model), seen, own, shrink_only=is_fp16(model))
        best = tuner.best_smoothing() if order.variants != [UNSMOOTHED] else None
        by_strength: dict[float | None, dict[str, tuple[Array, Array]]] = {}
        for variant in order.variants:
            rescaling = strength = None
            if best and unit.region and variant != UNSMOOTHED:
                strength = best[0] if variant == PER_LAYER else float(variant)
                rescaling = tuned[variant].rescalings[unit.region.name] = tuner.rescaling(strength, best[1])
                strengths[variant][unit.region.name] = strength
                ranges[variant] |= tuner.ranges(rescaling)
            if strength not in by_strength:
                by_strength[strength] = tuner.weights(rescaling, grid)
            for layer in unit.layers:
                rows = seen[layer.input].rows[:_STORED_ROWS]
                tuned[variant].layers[layer.name] = TunedLayer(
                    *by_strength[strength][layer.name], rescaling(rows) if rescaling else rows
                )

    parts = {}
    for number, variant in enumerate(order.variants):
        path = task.scratch / f"tuned-{number}.safetensors"
        save_tuned(tuned[variant], path)
        parts[variant] = TunedPart(
            file=task.save(path.name, path), ranges=ranges[variant], strengths=strengths[variant]
        )
    return Outcome(value=task.save("tuned.json", TuneResult(parts=parts)).model_dump())


def _observe(
    task: Task, model: ir.Model, units: list[Unit], order: TuneOrder
) -> tuple[list[dict[str, Channels]], dict[str, Moments]]:
    layers = [layer for unit in units for layer in unit.layers]
    channels = [{name: Channels(*form) for name, form in unit.channels.items()} for unit in units]
    moments = {layer.name: Moments(layer) for layer in layers}
    # One generator a layer, so that the rows drawn do not depend on how layers are grouped.
    generators = {layer.name: np.random.default_rng(0) for layer in layers}
    nodes = nodes_by_name(model)
    for activations in _activations(
        task, model, sorted({name for seen in channels for name in seen}), order.samples
    ):
        for seen in channels:
            for name, each in seen.items():
                each.add(activations[name])
        for layer in layers:
            most = -(-_ROWS // order.batches)
            moments[layer.name].add(
                input_rows(layer, nodes[layer.name], activations[layer.input], most, generators[layer.name])
            )
    return channels, moments


def _activations(
    task: Task, model: ir.Model, names: list[str], samples: StoredFile
) -> Iterator[dict[str, Array]]:
    """Run only as much of the model as these tensors need."""
    front, path = model.clone(), task.scratch / "front.onnx"
    values = ir.convenience.create_value_mapping(front.graph)
    front.graph.outputs.clear()
    front.graph.outputs.extend(values[name] for name in names)
    RemoveUnusedNodesPass()(front)
    save_model(front, path)
    session = open_session(path, task.settings)
    with ThreadPoolExecutor(1) as pool:  # The next batch runs while this one is added up.
        runs = (pool.submit(session.run, names, batch.inputs) for batch in read_batches(task, samples))
        for current, _ in pairwise(chain(runs, [None])):
            assert current is not None
            yield dict(zip(names, current.result(), strict=True))
