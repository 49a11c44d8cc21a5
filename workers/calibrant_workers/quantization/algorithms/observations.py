"""What the tuning samples show of one tensor's channels, and of one layer's inputs.

What has a value for each channel lies on the host. Anything larger lies where `xp` puts it.
"""

import math
from functools import cached_property
from types import ModuleType

import numpy as np

from calibrant_workers.arrays import Array, library_of, on_host, reduced
from calibrant_workers.quantization.layers import Layer
from calibrant_workers.quantization.thresholds import Thresholds

KEPT_ROWS = 512
_BLOCK = 256
_ROWS_AT_ONCE = 512


def finite_rows(rows: Array) -> Array:
    """Drop the rows, along the last axis but one, that hold NaN or infinity."""
    xp = library_of(rows)
    if np.isfinite(reduced(rows, "sum")):
        return rows
    usable = xp.isfinite(rows).all(-1).reshape(-1, rows.shape[-2]).all(0)
    return rows[..., usable, :]


class Channels:
    """Exact extremes, and a uniform sample of positions.

    Alternate batches count to two halves, so that each can show how far new data overshoots the other.
    """

    def __init__(self, count: int, axis: int, xp: ModuleType = np) -> None:
        self.halves = np.tile(np.array([[np.inf], [-np.inf]], np.float32), (2, 1, count))
        self.positions = [0, 0]
        self._rows = xp.empty((KEPT_ROWS, count), np.float32)
        self._axis, self._xp = axis, xp
        self._batches = 0
        self._draws = np.full(KEPT_ROWS, np.inf)
        self._rng = np.random.default_rng(0)

    @property
    def extremes(self) -> Array:
        """Each channel's least and greatest value, as two rows."""
        return np.stack([self.halves[:, 0].min(0), self.halves[:, 1].max(0)])

    @property
    def rows(self) -> Array:
        """In random order."""
        rows: Array = self._rows[self._xp.asarray(np.argsort(self._draws)[: sum(self.positions)])]
        return rows

    def add(self, activation: Array) -> None:
        xp = self._xp
        vectors = xp.moveaxis(xp.atleast_2d(activation), self._axis, -1)
        if not vectors.size:
            return
        low, high = (reduced(xp.atleast_2d(activation), how, self._axis) for how in ("min", "max"))
        if not np.isfinite([low, high]).all():
            usable = finite_rows(vectors.reshape(-1, vectors.shape[-1]).astype(np.float32))
            self.add(xp.moveaxis(usable, -1, self._axis))
            return
        half = self._batches % 2
        self.halves[half] = np.minimum(self.halves[half, 0], low), np.maximum(self.halves[half, 1], high)
        self.positions[half] += vectors.size // vectors.shape[-1]
        self._batches += 1
        # Keeping the rows that drew the lowest numbers gives every position the same chance.
        draws = np.concatenate([self._draws, self._rng.random(vectors.size // vectors.shape[-1])])
        kept, dropped = np.split(np.argpartition(draws, KEPT_ROWS), [KEPT_ROWS])
        new, places = kept[kept >= KEPT_ROWS], dropped[dropped < KEPT_ROWS]
        self._draws[places] = draws[new]
        indices = xp.asarray(np.stack([places, *np.unravel_index(new - KEPT_ROWS, vectors.shape[:-1])]))
        self._rows[indices[0]] = vectors[tuple(indices[1:])]


class Moments:
    """The mean of the vectors that a layer multiplies by its weight, and their covariance in bands.

    Unless it is `centred`, the mean counts as zero, for a layer whose bias will not make up for it.
    """

    def __init__(self, layer: Layer, xp: ModuleType = np, widest: int = 0, *, centred: bool = True) -> None:
        width = layer.size // layer.output_channels
        self.rows = 0
        self._xp, self._centred = xp, centred
        self._origin: Array | None = None
        self._sum = np.zeros((layer.groups, width))
        self._products = [
            (band, xp.zeros(_square(layer, band), np.float32)) for band in _bands(layer, widest)
        ]
        self._waiting: list[Array] = []

    def add(self, rows: Array) -> None:
        if (rows := finite_rows(rows)).size:
            self.rows += rows.shape[1]
            self._waiting.append(rows)
        if sum(each.shape[1] for each in self._waiting) >= _ROWS_AT_ONCE:
            self._add_waiting()

    @property
    def mean(self) -> Array:
        self._add_waiting()
        return np.asarray(on_host(self._origin)[:, 0] + self._sum / self.rows, np.float32)

    @cached_property
    def variances(self) -> Array:
        """To be read after the last rows, and before the covariances are taken."""
        self._add_waiting()
        squares = np.concatenate([on_host(each.diagonal(0, 1, 2)) for _, each in self._products], 1)
        return np.asarray(np.maximum(squares / self.rows - np.square(self._sum / self.rows), 0), np.float64)

    def take_covariances(self) -> list[tuple[slice, Array]]:
        """Finish them in place and hand them over, since they are large."""
        self._add_waiting()
        taken, self._products = self._products, []
        for band, products in taken:
            offsets = self._xp.asarray((self._sum[:, band] / self.rows).astype(np.float32))
            for block in self._blocks(products):
                strip = products[:, block, : block.stop]
                strip /= np.float32(self.rows)
                strip -= offsets[:, block, None] * offsets[:, None, : block.stop]
                products[:, : block.start, block] = strip[..., : block.start].swapaxes(1, 2)
        return taken

    def _blocks(self, products: Array) -> list[slice]:
        width = products.shape[1]
        size = _BLOCK if self._xp is np else width  # A GPU does twice the work sooner than more calls.
        return [slice(start, start + size) for start in range(0, width, size)]

    def _add_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        rows = self._xp.concatenate(waiting, axis=1)
        if self._origin is None:  # Sums about a point near the mean lose little to cancellation.
            self._origin = rows.sum(1, keepdims=True)
            self._origin *= np.float32(self._centred / rows.shape[1])
        if self._centred:
            rows -= self._origin
            self._sum += on_host(rows.sum(1))
        for band, products in self._products:
            own = rows[..., band]
            for block in self._blocks(products):  # Only those on and below the diagonal.
                columns = own[..., block]
                products[:, block, block] += columns.swapaxes(1, 2) @ columns  # BLAS does half the work.
                if block.start:
                    products[:, block, : block.start] += columns.swapaxes(1, 2) @ own[..., : block.start]


def _bands(layer: Layer, widest: int) -> list[slice]:
    """A wide covariance costs the square of its width, and a few thousand rows leave most of it to chance."""
    width = layer.size // layer.output_channels
    count = -(-width // (widest or (Thresholds.convolution_band if layer.op == "Conv" else Thresholds.band)))
    return [slice(width * number // count, width * (number + 1) // count) for number in range(count)]


def _square(layer: Layer, band: slice) -> tuple[int, int, int]:
    return layer.groups, band.stop - band.start, band.stop - band.start


def covariance_bytes(layer: Layer, widest: int = 0) -> int:
    return 4 * sum(math.prod(_square(layer, band)) for band in _bands(layer, widest))
