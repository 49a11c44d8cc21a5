"""A layer as a matrix product: [groups, outputs, K] weights times [groups, rows, K] inputs."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from calibrant_workers.arrays import Array, library_of
from calibrant_workers.quantization.layers import Layer


def is_one_matrix(layer: Layer) -> bool:
    """A transposed convolution, a stack of matrices and a weight on the left have no such view."""
    return layer.op == "Conv" or (len(layer.weight_shape) == 2 and layer.weight_index == 1)


def per_column(layer: Layer, by_channel: Array) -> Array:
    """Repeat one value for each input channel into [groups, K]."""
    taps = layer.size // layer.output_channels * layer.groups // layer.input_channels
    return np.repeat(by_channel, taps).reshape(layer.groups, -1)


def as_matrix(layer: Layer, weight: Array) -> Array:
    outputs_first: Array = library_of(weight).moveaxis(weight, layer.output_axis, 0)
    return outputs_first.reshape(layer.groups, layer.output_channels // layer.groups, -1)


def from_matrix(layer: Layer, matrix: Array) -> Array:
    flat = matrix.reshape(layer.output_channels, -1)
    return np.ascontiguousarray(flat.T if layer.output_axis else flat.reshape(layer.weight_shape))


def input_rows(layer: Layer, node: ir.Node, activation: Array, most: int, rng: np.random.Generator) -> Array:
    """Return up to `most` of the vectors that the layer multiplies by its weight."""
    xp = library_of(activation)

    def draw(count: int) -> Array:
        return np.arange(count) if count <= most else np.sort(rng.choice(count, most, replace=False))

    if layer.op == "Conv":
        rows = _patches(layer, node, activation, draw)
    else:
        vectors = xp.moveaxis(xp.atleast_2d(activation), layer.channel_axis, -1)
        vectors = vectors.reshape(-1, layer.input_channels)
        rows = vectors.take(xp.asarray(draw(len(vectors))), 0)[np.newaxis]
    return rows.astype(np.float32, copy=False)


def _patches(layer: Layer, node: ir.Node, activation: Array, draw: Callable[[int], Array]) -> Array:
    """The channels go first, so that one list of places serves them all."""
    xp, kernel = library_of(activation), np.array(layer.weight_shape[2:])
    rank, (samples, channels, *sizes) = len(kernel), activation.shape
    strides, dilations = np.array(
        [node.attributes.get_ints(name, [1] * rank) for name in ("strides", "dilations")]
    )
    reach = (kernel - 1) * dilations + 1
    before, after = np.reshape(node.attributes.get_ints("pads", [0] * 2 * rank), (2, rank))
    if node.attributes.get_string("auto_pad", "").startswith("SAME"):
        before, after = (reach - 1) // 2, reach // 2
    outer = before + sizes + after
    padded = xp.zeros((channels, samples, *outer.tolist()), activation.dtype)
    padded[:, :, *map(slice, before.tolist(), (before + sizes).tolist())] = activation.swapaxes(0, 1)

    positions = samples, *((outer - reach) // strides + 1).clip(0)
    sample, *places = np.unravel_index(draw(math.prod(positions)), positions)
    corners = np.ravel_multi_index((sample, *(places * strides[:, None])), padded.shape[1:])
    offsets = np.indices(layer.weight_shape[2:]).reshape(rank, -1) * dilations[:, None]
    taps = np.ravel_multi_index(tuple(offsets), outer.tolist())
    columns: Array = padded.reshape(channels, -1).take(xp.asarray(taps[:, None] + corners), 1)
    return columns.reshape(layer.groups, layer.size // layer.output_channels, len(corners)).swapaxes(1, 2)
