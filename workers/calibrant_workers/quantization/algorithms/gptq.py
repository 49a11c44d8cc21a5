"""Error-compensated rounding (GPTQ, Frantar et al. 2022).

A layer's inputs are correlated, so the error of rounding one weight can mostly be cancelled by moving the
weights that are still to be rounded. The result is ordinary 8-bit weights, and costs nothing at inference.
"""

from contextlib import suppress

import numpy as np

from calibrant_workers.arrays import library_of, on_host
from calibrant_workers.quantization.algorithms.observations import Moments
from calibrant_workers.quantization.grids import INT8, Grid
from calibrant_workers.quantization.rewriter import Array

DAMPING = 0.01
_BLOCK = 64  # The CUDA kernel has room for no more.
_FACTOR_BLOCK = 128


class Gptq:
    """Factors the inputs' covariance once, for any weights and any rescalings of those inputs."""

    def __init__(self, moments: Moments) -> None:
        variances = moments.variances
        self._bands = [
            (columns, _Band(covariance, variances[:, columns], moments.rows))
            for columns, covariance in moments.take_covariances()
        ]
        # Of each input's variance, the part that no later one can stand in for: [groups, K].
        self.residuals = np.concatenate([band.residuals for _, band in self._bands], 1)

    def round(self, weights: Array, steps: Array, divisors: Array, grid: Grid) -> Array:
        """Return codes for [groups, outputs, K] weights, whose inputs are to be divided by `divisors`.

        `steps` has the scale of each output channel, for the weights multiplied by those divisors.
        """
        codes = [band.round(weights[..., its], steps, divisors[:, its], grid) for its, band in self._bands]
        return np.concatenate(codes, 2)


class _Band:
    """Neighbouring inputs, which make up for each other's errors. Their covariance is factored as U D U'."""

    def __init__(self, covariance: Array, variances: Array, rows: int) -> None:
        self._order = np.argsort(-variances.sum(0), kind="stable")
        self._feedback, self.residuals = None, variances
        with suppress(np.linalg.LinAlgError):  # The weights are then simply rounded.
            residuals = _factor(covariance, variances, self._order, rows)
            self._feedback, self.residuals = covariance, residuals[:, np.argsort(self._order)]

    def round(self, weights: Array, steps: Array, divisors: Array, grid: Grid) -> Array:
        xp, feedback = library_of(weights), self._feedback
        if feedback is None:
            scaled = on_host(weights) * divisors[:, None] / steps[..., None]
            return grid.snap(scaled).astype(grid.dtype.numpy())
        if xp is np:
            from calibrant_workers.quantization.algorithms.gptq_cpu import round_block
        else:
            from calibrant_workers.quantization.algorithms.gptq_cuda import round_block
        # Columns first, so that each step works on contiguous memory.
        errors = xp.ascontiguousarray(weights.swapaxes(1, 2).take(xp.asarray(self._order), 1))
        errors /= xp.asarray(steps[:, None], np.float32)
        divisors = xp.asarray(np.ascontiguousarray(divisors[:, self._order], np.float32))
        codes = xp.empty(errors.shape, np.int8 if grid is INT8 else np.float16)
        for start in range(0, errors.shape[1], _BLOCK):
            block = slice(start, start + _BLOCK)
            pulls = feedback[:, block, :start] @ errors[:, :start]
            round_block(errors, pulls, feedback, divisors, start, grid.limit, grid is not INT8)
            codes[:, block] = pulls
        codes = codes.take(xp.asarray(np.argsort(self._order)), 1)
        return on_host(codes).astype(grid.dtype.numpy(), copy=False).swapaxes(1, 2)


def _factor(covariance: Array, variances: Array, order: Array, rows: int) -> Array:
    """Overwrite the covariance with U', whose row k weighs the errors before column k, and return D.

    This is Cholesky's method by blocks. Only those on the diagonal visit the host.
    """
    xp, width, last_first = library_of(covariance), len(order), order[::-1].copy()
    covariance[...] = covariance.take(xp.asarray(last_first), 1)
    matrix = covariance.take(xp.asarray(last_first), 2)
    # With few rows for its width, part of the correlation is chance: trust it less.
    shrink = DAMPING + 0.25 * width / rows
    damping = shrink * variances[:, last_first] + 1e-4 * variances.mean(1, keepdims=True)
    damping += 1e-9 * variances.mean() + 1e-30  # A constant group's covariance is all rounding error.
    roots = np.empty(variances.shape, np.float32)
    for start in range(0, width, _FACTOR_BLOCK):
        block = slice(start, start + _FACTOR_BLOCK)
        panel = matrix[:, start:, block]
        panel -= matrix[:, start:, :start] @ matrix[:, block, :start].swapaxes(1, 2)
        size = panel.shape[2]
        corner = np.linalg.cholesky(on_host(panel[:, :size]) + damping[:, block, None] * np.eye(size))
        roots[:, block] = np.diagonal(corner, axis1=1, axis2=2)
        panel[:, :size] = xp.asarray(corner.astype(np.float32))
        if panel.shape[1] > size:
            inverse = xp.asarray(np.linalg.inv(corner).astype(np.float32))
            panel[:, size:] = panel[:, size:] @ inverse.swapaxes(1, 2)
    if not np.isfinite(roots).all():
        raise np.linalg.LinAlgError
    matrix /= xp.asarray(roots[:, None])
    covariance[...] = matrix.swapaxes(1, 2)[:, ::-1, ::-1]
    return np.asarray(np.square(roots)[:, ::-1])
