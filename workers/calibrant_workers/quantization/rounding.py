"""Weights on an 8-bit grid, with one scale for each output channel."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from calibrant_workers.quantization.grids import FP16_MAX, FP16_SMALLEST_NORMAL, Grid, storable
from calibrant_workers.quantization.layers import Layer
from calibrant_workers.quantization.rewriter import Array, name_of, nodes_by_name
from calibrant_workers.thread_pool import side_by_side


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    codes: Array
    scales: Array


def weight_scales(peaks: Array, grid: Grid, *, nearest: bool = False) -> Array:
    """Scales that FP16 holds exactly, so that the FP32 and the FP16 graph have the same weights.

    They are rounded up, so that nothing clips, unless the codes exist already and need the `nearest`.
    """
    scales = peaks.astype(np.float64) / grid.limit
    if not FP16_SMALLEST_NORMAL <= peaks.max() <= FP16_MAX:
        return storable(scales, ir.DataType.FLOAT)
    return storable(scales.astype(np.float16) if nearest else scales, ir.DataType.FLOAT16).astype(np.float32)


def round_to_nearest(layer: Layer, node: ir.Node, grid: Grid) -> QuantizedWeight:
    scales = weight_scales(layer.peaks(node), grid)
    codes = grid.snap(layer.weight(node) / layer.along(layer.output_axis, scales))
    return QuantizedWeight(codes.astype(grid.dtype.numpy()), scales)


def round_layers(model: ir.Model, layers: list[Layer], grid: Grid) -> dict[str, QuantizedWeight]:
    """Layers that read one weight along one axis get the same object, and so share a DequantizeLinear."""
    nodes = nodes_by_name(model)
    keys = {
        layer: (name_of(nodes[layer.name].inputs[layer.weight_index]), layer.output_axis) for layer in layers
    }
    distinct = {key: layer for layer, key in keys.items()}
    weights = side_by_side(lambda layer: round_to_nearest(layer, nodes[layer.name], grid), distinct.values())
    rounded = dict(zip(distinct, weights, strict=True))
    return {layer.name: rounded[key] for layer, key in keys.items()}
