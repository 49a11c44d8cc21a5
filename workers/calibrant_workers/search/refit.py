"""Refitting the layers around the noisiest one after another, each to what those before it now give."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from calibrant_workers.quantization.algorithms.observations import finite_rows
from calibrant_workers.quantization.algorithms.refitting import refit_weight, wanted_rows
from calibrant_workers.quantization.layers import Layer
from calibrant_workers.quantization.matrices import input_rows
from calibrant_workers.quantization.rewriter import Array, name_of, nodes_by_name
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
    for layer in layers:
        exact, fed = _inputs(bench, quantizer, layer)
        weight = layer.weight(nodes_by_name(quantizer.model)[layer.name])
        with threadpool_limits(1):  # The number of BLAS threads would show in the last bits.
            codes = refit_weight(layer, weight, exact, fed, quantizer.scales[layer.input])
        if codes is not None:
            shift = quantizer.padded.get(layer.name, 0)
            mean, fed_mean = (each.mean(1, np.float64) + shift for each in (exact, fed))
            refitted[layer.name] = TunedLayer(codes, mean, quantizer.scheme.tuned[layer.name].rows, fed_mean)
            quantizer = quantizer.retuned(layer.name, refitted[layer.name])
    return refitted


def _inputs(bench: Bench, quantizer: Quantizer, layer: Layer) -> Array:
    """The vectors at the same positions in the float model and in the quantized one."""
    samples = bench.notes.tuning
    assert samples is not None
    most, found = -(-wanted_rows(layer) // len(samples.sizes)), []
    for model in (quantizer.model, quantizer.graph()):
        node, rng = nodes_by_name(model)[layer.name], np.random.default_rng(0)
        name = name_of(node.inputs[layer.input_index])
        batches = bench.activations(model, [name], samples)
        found.append(np.concatenate([input_rows(layer, node, each[name], most, rng) for each in batches], 1))
    # Where the data decides the number of positions, as after a threshold, the two may not line up.
    return finite_rows(np.stack(found if found[0].shape == found[1].shape else found[:1] * 2))
