"""Refitting a layer's weights to what the quantized layers before it really give (ERQ, Zhong et al. 2024).

Where a layer has many more inputs than its signal has dimensions, as after a bank of filters, some of them
can stand in for what others lost. Ridge regression finds the weights that best restore the float results.
"""

import numpy as np

from calibrant_workers.arrays import Array
from calibrant_workers.quantization.algorithms.gptq import Gptq
from calibrant_workers.quantization.algorithms.observations import Moments
from calibrant_workers.quantization.grids import INT8, weight_scales
from calibrant_workers.quantization.layers import Layer
from calibrant_workers.quantization.matrices import as_matrix, from_matrix
from calibrant_workers.quantization.thresholds import Thresholds

_MOST_ROWS, _MOST_VALUES = 12_288, 2**25
_LEAST_ROWS_AN_INPUT = 2


def wanted_rows(layer: Layer) -> int:
    """0 if enough of them would not fit in memory."""
    width = layer.size // layer.output_channels
    rows = min(_MOST_ROWS, _MOST_VALUES // (layer.groups * width))
    return rows * (rows >= _LEAST_ROWS_AN_INPUT * width)


def refit_weight(layer: Layer, weight: Array, exact: Array, fed: Array, step: float) -> Array | None:
    """The weight's new codes, or None if they do not help on rows that the fit has not seen.

    `exact` and `fed` are the same [groups, rows, K] inputs in the float model and in the quantized one.
    """
    matrix, (_, rows, width) = as_matrix(layer, weight).astype(np.float32), fed.shape
    if rows < max(_LEAST_ROWS_AN_INPUT * width, 16):
        return None
    change = _best_change(fed / np.float32(step), (exact - fed) @ matrix.swapaxes(1, 2), matrix != 0)
    if change is None:
        return None
    (moments := Moments(layer, widest=Thresholds.band)).add(fed)
    steps = weight_scales(abs(matrix).max(2), INT8, nearest=True)
    codes = Gptq(moments).round(matrix + change / np.float32(step), steps, np.ones_like(fed[:, 0]), INT8)
    return from_matrix(layer, codes)


def _best_change(codes: Array, lost: Array, is_free: Array) -> Array | None:
    """Fitted to the first three quarters of the rows, and judged on the rest. Pruned weights stay 0."""
    cut = codes.shape[1] * 3 // 4
    codes, lost = (each - each[:, :cut].mean(1, keepdims=True) for each in (codes, lost))
    seen = codes[:, :cut].swapaxes(1, 2) / np.float32(cut)
    covariance, shared = seen @ codes[:, :cut], seen @ lost[:, :cut]
    best, least = None, np.square(lost[:, cut:]).sum() * 10 ** (-Thresholds.least_refit_gain_db / 10)
    for ridge in Thresholds.ridges:
        change = np.linalg.solve(covariance + ridge * np.eye(codes.shape[2]), shared).astype(np.float32)
        change *= is_free.swapaxes(1, 2)
        if (noise := np.square(lost[:, cut:] - codes[:, cut:] @ change).sum()) < least:
            best, least = change.swapaxes(1, 2), noise
    return best
