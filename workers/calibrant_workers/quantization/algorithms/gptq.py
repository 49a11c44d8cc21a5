"""Error-compensated rounding (GPTQ, Frantar et al. 2022).

A layer's inputs are correlated, so the error of rounding one weight can mostly be cancelled by moving the
weights that are still to be rounded. The result is ordinary weights, and costs nothing at inference.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from calibrant_workers.arrays import Array, library_of, on_host
from calibrant_workers.quantization.algorithms.observations import Moments
from calibrant_workers.quantization.grids import FP8, Grid

DAMPING = 0.01
_BLOCK = 64  # The CUDA kernel has room for no more.
_CUDA_THREADS = 64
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

        `steps` has the scale of each output channel, for the weights multiplied by those divisors. These
        are [groups, K], or have the weights' shape where scales change along a channel.
        """
        factors = divisors.reshape(len(weights), -1, weights.shape[2])
        codes = [band.round(weights[..., its], steps, factors[..., its], grid) for its, band in self._bands]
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
            scaled = on_host(weights) * on_host(divisors) / steps[..., None]
            return grid.snap(scaled).astype(grid.dtype.numpy())
        # Columns first, so that each step works on contiguous memory.
        errors = xp.ascontiguousarray(weights.swapaxes(1, 2).take(xp.asarray(self._order), 1))
        errors /= xp.asarray(steps[:, None], np.float32)
        divisors = xp.asarray(divisors, np.float32).swapaxes(1, 2).take(xp.asarray(self._order), 1)
        codes = xp.empty(errors.shape, np.float16 if grid is FP8 else np.int8)
        for start in range(0, errors.shape[1], _BLOCK):
            block = slice(start, start + _BLOCK)
            pulls = feedback[:, block, :start] @ errors[:, :start]
            own = xp.broadcast_to(divisors[:, block], pulls.shape).copy()
            _inner_loop(xp)(errors, pulls, feedback, own, start, grid.lowest, grid.limit, grid is FP8)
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


@cache
def _inner_loop(xp: ModuleType) -> Callable[..., None]:
    """`_round_block`, compiled for where the arrays lie."""
    if xp is np:
        from calibrant_workers.compiling import compiled  # Numba takes a second to load.

        return compiled(_round_block)
    kernel = xp.RawKernel(_ROUND_BLOCK_IN_CUDA, "round_block")

    def launch(
        errors: Any,
        pulls: Any,
        feedback: Any,
        divisors: Any,
        start: int,
        lowest: float,
        limit: float,
        is_e4m3: bool,
    ) -> None:
        groups, width, outputs = errors.shape
        sizes = np.array([groups, width, outputs, start, pulls.shape[1]], np.int32)
        arguments = (
            errors,
            pulls,
            feedback,
            divisors,
            *sizes,
            np.float32(lowest),
            np.float32(limit),
            np.int32(is_e4m3),
        )
        kernel((-(-groups * outputs // _CUDA_THREADS),), (_CUDA_THREADS,), arguments)

    return launch


def _round_block(
    errors: Any,
    pulls: Any,
    feedback: Any,
    divisors: Any,
    start: int,
    lowest: float,
    limit: float,
    is_e4m3: bool,
) -> None:
    """Round the columns from `start`, of [groups, K, outputs], one after another.

    In those columns `errors` comes with the weights and leaves with what rounding took from them. `pulls`
    comes with what earlier blocks' errors ask of them, and leaves with their codes. `divisors` has its shape.
    """
    low, high = np.float32(lowest), np.float32(limit)
    for group in range(pulls.shape[0]):
        for offset in range(pulls.shape[1]):
            column = start + offset
            pull, own, divisor = pulls[group, offset], errors[group, column], divisors[group, offset]
            for earlier in range(start, column):
                share, error = feedback[group, column, earlier], errors[group, earlier]
                for output in range(pull.size):
                    pull[output] += share * error[output]
            for output in range(pull.size):
                wanted = own[output] + pull[output] * np.float32(own[output] != 0)  # A pruned one stays 0.
                pull[output] = min(max(wanted * divisor[output], low), high)
            if is_e4m3:
                for output in range(pull.size):
                    step = math.ldexp(1.0, max(math.frexp(pull[output])[1] - 4, -9))
                    pull[output] = np.rint(pull[output] / step) * step
            else:
                np.rint(pull, pull)
            for output in range(pull.size):
                own[output] -= pull[output] * (np.float32(1) / divisor[output])


# With a thread for each output channel.
_ROUND_BLOCK_IN_CUDA = """
extern "C" __global__ void round_block(float* errors, float* pulls, const float* feedback,
        const float* divisors, int groups, int width, int outputs, int start, int count, float lowest,
        float limit, int is_e4m3) {
    const size_t thread = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
    const size_t group = thread / outputs, output = thread % outputs;
    if (group >= groups) return;
    float lost[64];
    for (int offset = 0; offset < count; offset++) {
        const size_t column = group * width + start + offset;
        const size_t place = (group * count + offset) * outputs + output;
        float& pull = pulls[place];
        float& own = errors[column * outputs + output];
        float value = pull;
        for (int earlier = 0; earlier < offset; earlier++)
            value += feedback[column * width + start + earlier] * lost[earlier];
        value = own == 0 ? 0.0f : fminf(fmaxf((own + value) * divisors[place], lowest), limit);
        const float step = is_e4m3 ? ldexpf(1, max(ilogbf(value), -6) - 3) : 1;
        pull = value = rintf(value / step) * step;
        own = lost[offset] = own - value / divisors[place];
    }
}
"""
