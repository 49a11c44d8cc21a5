"""A layer as a matrix product: [groups, outputs, K] weights times [groups, rows, K] inputs."""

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
    if layer.op == "Conv":
        vectors, position_axes = _patches(layer, node, activation), activation.ndim - 1
    else:
        vectors = xp.moveaxis(xp.atleast_2d(activation), layer.channel_axis, -1)
        position_axes = vectors.ndim - 1
    positions = vectors.shape[:position_axes]
    count = int(np.prod(positions))
    chosen = np.arange(count) if count <= most else np.sort(rng.choice(count, most, replace=False))
    indices = xp.asarray(np.stack(np.unravel_index(chosen, positions)))
    rows: Array = vectors[tuple(indices)].astype(np.float32, copy=False)
    width = layer.size // layer.output_channels
    return rows.reshape(len(chosen), layer.groups, width).swapaxes(0, 1)


def _patches(layer: Layer, node: ir.Node, activation: Array) -> Array:
    """A view of shape [N, *positions, C, *kernel]."""
    xp, kernel = library_of(activation), layer.weight_shape[2:]
    rank = len(kernel)
    strides = node.attributes.get_ints("strides", [1] * rank)
    dilations = node.attributes.get_ints("dilations", [1] * rank)
    reach = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    pads = list(node.attributes.get_ints("pads", [0] * 2 * rank))
    if node.attributes.get_string("auto_pad", "").startswith("SAME"):
        pads = [(span - 1) // 2 for span in reach] + [span // 2 for span in reach]
    if any(pads):
        activation = xp.pad(activation, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    windows = xp.lib.stride_tricks.sliding_window_view(activation, reach, axis=tuple(range(2, 2 + rank)))
    steps = [slice(None, None, step) for step in (1, 1, *strides, *dilations)]
    patches: Array = xp.moveaxis(windows[tuple(steps)], 1, 1 + rank)
    return patches
