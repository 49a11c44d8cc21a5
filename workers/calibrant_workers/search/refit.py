"""Refitting the layers around the noisiest one after another, each to what those before it now give."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir
from threadpoolctl import threadpool_limits

from calibrant_workers.arrays import Array
from calibrant_workers.quantization.algorithms.observations import finite_rows
from calibrant_workers.quantization.algorithms.refitting import refit_weight, wanted_rows
from calibrant_workers.quantization.layers import Layer
from calibrant_workers.quantization.matrices import input_rows
from calibrant_workers.quantization.rewriter import name_of, nodes_by_name
from calibrant_workers.quantization.scheme import Quantizer, TunedLayer
from calibrant_workers.quantization.thresholds import Thresholds
from calibrant_workers.search.bench import Bench, step
from calibrant_workers.search.mixed_precision import noise_powers
from calibrant_workers.search.recipe import Candidate, Recipe
from calibrant_workers.search.tuned_file import Tuned, save_tuned
from calibrant_workers.wording import listing


def refit(bench: Bench, best: Candidate) -> list[Recipe]:
    """Only convolutions: a transformer's inputs have too few dimensions to spare."""
    layers = best.quantizer.placement.layers
    near = {*after_the_noisiest([each.name for each in layers], bench.notes.sensitivity)}
    near &= best.quantizer.scheme.tuned.keys()
    layers = [each for each in layers if each.name in near and each.op == "Conv" and wanted_rows(each)]
    if not layers or not (refitted := _refitted(bench, best.quantizer, layers)):
        return []
    bench.monitor.log(f"refitted {listing(list(refitted))}")
    save_tuned(Tuned(layers=refitted), path := bench.scratch / "refitted.safetensors")
    return [replace(best.recipe, tuned=(*best.recipe.tuned, path), refitted=tuple(refitted))]


def after_the_noisiest(layers: Sequence[str], sensitivity: Mapping[str, float]) -> list[str]:
    """Of these layers in their order, each that makes much of their noise, and the next few."""
    ranked = noise_powers(sensitivity)
    powers = np.array([ranked.get(name, 0.0) for name in layers])
    is_noisy = powers > Thresholds.noisiest_share * max(powers.sum(), Thresholds.enough_noise_power)
    return [name for n, name in enumerate(layers) if is_noisy[max(n - Thresholds.followers, 0) : n + 1].any()]


@step("refit")
def _refitted(bench: Bench, quantizer: Quantizer, layers: list[Layer]) -> dict[str, TunedLayer]:
    refitted = {}
    for layer, wanted in zip(layers, _inputs(bench, quantizer.model, layers), strict=True):
        (given,) = _inputs(bench, quantizer.graph(), [layer])
        # Where the data decides the number of positions, as after a threshold, the two may not line up.
        exact, fed = finite_rows(np.stack([wanted, given if given.shape == wanted.shape else wanted]))
        weight = layer.weight(nodes_by_name(quantizer.model)[layer.name])
        with threadpool_limits(1):  # The number of BLAS threads would show in the last bits.
            codes = refit_weight(layer, weight, exact, fed, quantizer.scales[layer.input])
        if codes is not None:
            shift = quantizer.late_shifts.get(layer.name, 0)
            mean, fed_mean = (each.mean(1, np.float64) + shift for each in (exact, fed))
            refitted[layer.name] = TunedLayer(codes, mean, quantizer.scheme.tuned[layer.name].rows, fed_mean)
            quantizer = quantizer.retuned(layer.name, refitted[layer.name])
    return refitted


def _inputs(bench: Bench, model: ir.Model, layers: list[Layer]) -> list[Array]:
    """Each layer's vectors, from the same positions in any model."""
    samples, nodes = bench.notes.tuning, nodes_by_name(model)
    assert samples is not None
    names = [name_of(nodes[layer.name].inputs[layer.input_index]) for layer in layers]
    draws = [(np.random.default_rng(0), list[Array]()) for _ in layers]
    for seen in bench.activations(model, sorted({*names}), samples):
        for layer, name, (rng, rows) in zip(layers, names, draws, strict=True):
            most = -(-wanted_rows(layer) // len(samples.sizes))
            rows.append(input_rows(layer, nodes[layer.name], seen[name], most, rng))
    return [np.concatenate(draws.pop(0)[1], 1) for _ in layers]
