"""Fitting one unit's weights in blocks: activation-aware scales (AWQ, Lin et al. 2023), clipping, then GPTQ.

A weight's error counts by the power of its input. After GPTQ only that part of the power counts which no
other input stands in for, so the scales and the clipping are chosen by those residuals.
"""

from collections.abc import Mapping
from types import ModuleType
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from calibrant_workers.arrays import Array, library_of, on_host
from calibrant_workers.quantization.algorithms.gptq import Gptq
from calibrant_workers.quantization.algorithms.observations import Moments, covariance_bytes
from calibrant_workers.quantization.algorithms.tuning import Unit, input_key
from calibrant_workers.quantization.blocks import block_steps, in_blocks
from calibrant_workers.quantization.grids import Format
from calibrant_workers.quantization.layers import Layer
from calibrant_workers.quantization.matrices import as_matrix, input_rows
from calibrant_workers.quantization.thresholds import Thresholds

_JUDGING_OUTPUTS = 256  # Of a matrix, to choose a strength on.
_WEIGHTS_AT_ONCE = 1 << 21  # Output channels are independent, so a wide matrix goes in pieces.


class Fitted(NamedTuple):
    codes: Array  # [outputs, K]
    clipping: Array  # [outputs, blocks]: each scale over the one that clips nothing.
    db: float  # Estimated, at the layer's own output.


def unit_bytes(unit: Unit) -> int:
    """Its covariances, and its weights in the session that runs it."""
    covariances = sum(covariance_bytes(each, Thresholds.block_band) for each in unit.distinct_readers)
    return covariances + 4 * sum(layer.size for layer in unit.layers)


class BlockTuner:
    def __init__(
        self, unit: Unit, nodes: Mapping[str, ir.Node], form: Format, rows_a_batch: int, xp: ModuleType
    ) -> None:
        self._unit, self._nodes, self._form, self._rows_a_batch, self._xp = (
            unit,
            nodes,
            form,
            rows_a_batch,
            xp,
        )
        # A bias would take a kernel of its own, so GPTQ has to make up for the inputs' mean as well.
        self._moments = {
            input_key(layer): Moments(layer, xp, Thresholds.block_band, centred=False)
            for layer in unit.distinct_readers
        }
        self._rng = np.random.default_rng(0)

    def add(self, activations: dict[str, Array]) -> None:
        for layer in self._unit.distinct_readers:
            node, seen = self._nodes[layer.name], activations[layer.input]
            self._moments[input_key(layer)].add(input_rows(layer, node, seen, self._rows_a_batch, self._rng))

    def fit(self, *, shrink_only: bool) -> tuple[Array | None, dict[Layer, Fitted]]:
        """What to divide the inputs by, and each weight for those. Nothing, if no row was finite."""
        if not all(each.rows for each in self._moments.values()):
            return None, {}
        factored = {key: Gptq(each) for key, each in self._moments.items()}
        matrices = []
        for layer in self._unit.layers:
            weight = self._xp.asarray(layer.weight(self._nodes[layer.name]), np.float32)
            key = input_key(layer)
            matrices.append(
                _Matrix(as_matrix(layer, weight)[0], self._moments[key], factored[key], self._form)
            )
        divisors = self._divisors(matrices, shrink_only)
        return divisors, {
            layer: each.fit(divisors) for layer, each in zip(self._unit.layers, matrices, strict=True)
        }

    def _divisors(self, matrices: list["_Matrix"], shrink_only: bool) -> Array | None:
        if (region := self._unit.region) is None:
            return None
        inputs = _relative([each.residuals for each in matrices])
        weights = _relative([each.energy for each in matrices])
        choices = [inputs**strength / weights ** (1 - strength) for strength in Thresholds.block_strengths]
        unscaled = [each.noise(np.ones_like(inputs)) for each in matrices]
        left = [np.divide([each.noise(choice) for each in matrices], unscaled).mean() for choice in choices]
        if 10 * np.log10(min(left)) > -(
            Thresholds.worth_folding_db if region.folds else Thresholds.worth_a_mul_db
        ):
            return None
        best = choices[np.argmin(left)]
        return np.asarray(best / (best.min() if shrink_only else np.exp(np.log(best).mean())), np.float32)


def _relative(powers: list[Array]) -> Array:
    """Each channel's usual magnitude. One that was quiet on the samples may not stay so, hence the floor."""
    shares = np.mean([each / max(each.mean(), 1e-30) for each in powers], axis=0)
    return np.asarray(np.sqrt(np.maximum(shares, max(np.median(shares) / 16, 1e-8))), np.float32)


class _Matrix:
    def __init__(self, matrix: Array, moments: Moments, gptq: Gptq, form: Format) -> None:
        self._matrix, self._gptq, self._form, self._xp = matrix, gptq, form, library_of(matrix)
        self.residuals = gptq.residuals[0].astype(np.float32)
        self.energy = on_host(self._xp.einsum("ok,ok->k", matrix, matrix))
        self._signal = float(self.energy @ moments.variances[0])

    def noise(self, divisors: Array) -> float:
        """Up to a factor, what rounding would add."""
        some = self._matrix[:: -(-len(self._matrix) // _JUDGING_OUTPUTS)] * self._xp.asarray(divisors)
        steps = block_steps(in_blocks(some, self._form.block), self._form)
        return float(((steps * steps).sum(0) * self._salience(divisors).sum(1)).sum()) + 1e-30

    def _salience(self, divisors: Array) -> Array:
        """How much each scaled weight's error counts: [blocks, size]."""
        return in_blocks(self._xp.asarray(self.residuals / np.square(divisors))[None], self._form.block)[0]  # type: ignore[no-any-return]

    def fit(self, divisors: Array | None) -> Fitted:
        outputs, width = self._matrix.shape
        divisors = np.ones(width, np.float32) if divisors is None else divisors
        count = max(_WEIGHTS_AT_ONCE // width, 1)
        pieces = [self._round(self._matrix[at : at + count], divisors) for at in range(0, outputs, count)]
        codes, clipping, noises = zip(*pieces, strict=True)
        db = 10 * np.log10((self._signal + 1e-20) / (sum(noises) + 1e-30))
        return Fitted(np.concatenate(codes), np.concatenate(clipping), float(db))

    def _round(self, weights: Array, divisors: Array) -> tuple[Array, Array, float]:
        xp, grid, size = self._xp, self._form.weights, self._form.block
        salience, factors = self._salience(divisors), xp.asarray(divisors)
        blocks = in_blocks(xp.ascontiguousarray(weights) * factors, size)
        steps = block_steps(blocks, self._form)
        blocks /= steps[..., None]

        def noise(share: float) -> Array:
            errors = blocks / np.float32(share)
            errors -= grid.snap(errors)
            errors *= errors
            return xp.einsum("obk,bk->ob", errors, salience) * np.float32(share**2)  # type: ignore[no-any-return]

        noises = xp.stack([noise(share) for share in Thresholds.block_clippings])
        clipping = xp.asarray(Thresholds.block_clippings, np.float32)[noises.argmin(0)]
        factors = factors / xp.repeat(steps * clipping, size, 1)[:, : len(divisors)]
        codes = self._gptq.round(weights[None], np.ones((1, len(weights))), factors[None], grid)[0]
        return codes.astype(np.int8), on_host(clipping), float((noises.min(0) * steps * steps).sum())
