"""Bias correction (Nagel et al. 2019): give back what rounding takes from each output channel's mean."""

import numpy as np

from calibrant_workers.arrays import Array
from calibrant_workers.quantization.grids import QuantizedWeight
from calibrant_workers.quantization.layers import Layer
from calibrant_workers.quantization.matrices import as_matrix, per_column
from calibrant_workers.quantization.thresholds import Thresholds


def rounded_mean(layer: Layer, mean: Array, errors: Array) -> Array:
    """`mean` is of the layer's input, and `errors` is what rounding takes from a sample of it.

    Clipping is left aside: it hits rare values, and making up for it would shift the rest.
    """
    drift = errors.mean(0)
    is_real = np.square(drift) * len(errors) > Thresholds.bias_standard_errors**2 * errors.var(0)
    return np.asarray(mean - per_column(layer, drift * is_real))


def lost_mean(layer: Layer, weight: Array, quantized: QuantizedWeight, mean: Array, fed: Array) -> Array:
    """`mean` is of the float layer's input, and `fed` of the quantized one's."""
    exact = as_matrix(layer, weight).astype(np.float32, copy=False)
    codes = as_matrix(layer, quantized.codes).astype(np.float32)
    # Not BLAS, whose last bits depend on the number of threads.
    wanted, got = np.einsum("gok,gk->go", exact, mean), np.einsum("gok,gk->go", codes, fed)
    return np.asarray(wanted.ravel() - got.ravel() * quantized.scales)
