"""The number formats, scales that are safe in the type they are stored in, and weights on them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from calibrant_workers.arrays import Array, library_of
from calibrant_workers.quantization.layers import Layer
from calibrant_workers.quantization.rewriter import name_of, nodes_by_name
from calibrant_workers.thread_pool import side_by_side

FP16_MAX = 65504.0
FP16_SMALLEST_NORMAL = 2.0**-14


@dataclass(frozen=True)
class Grid:
    name: str
    dtype: ir.DataType
    limit: float
    nearest: Callable[[Array], Array]
    lowest: float

    def snap(self, scaled: Array) -> Array:
        """Round values that are already divided by their scale."""
        return self.nearest(scaled.clip(self.lowest, self.limit))

    def rounding_errors(self, values: Array, scale: float) -> Array:
        """What rounding takes from each value, with clipping left aside."""
        step = np.float32(max(scale, 1e-37))
        scaled = library_of(values).divide(values, step).clip(self.lowest, self.limit)
        errors: Array = scaled - self.nearest(scaled)
        errors *= np.float32(scale)
        return errors


def _nearest_whole(values: Array) -> Array:
    whole: Array = library_of(values).rint(values)
    return whole


def _nearest_e4m3(values: Array) -> Array:
    return values.astype(ir.DataType.FLOAT8E4M3FN.numpy()).astype(values.dtype)


INT8 = Grid("int8", ir.DataType.INT8, 127, _nearest_whole, -127)
FP8 = Grid("fp8", ir.DataType.FLOAT8E4M3FN, 448, _nearest_e4m3, -448)
INT4 = Grid("int4", ir.DataType.INT4, 7, _nearest_whole, -8)  # It cannot spare a level for symmetry.


@dataclass(frozen=True)
class Format:
    weights: Grid
    activations: Grid | None  # None leaves them in FP16.
    block: int = 0  # So many of an output channel's weights share a scale; with 0, all do.

    @property
    def wider(self) -> str:
        """What a layer gets that is too sensitive for it."""
        return "FP16" if self.activations else "INT8"


# Blocks of 128 would have to be padded in many small decoders, and cost them more than they save.
FORMATS = {"int8": Format(INT8, INT8), "fp8": Format(FP8, FP8), "int4": Format(INT4, None, 64)}
GRIDS = {name: each.activations for name, each in FORMATS.items() if each.activations}


def storable(scales: Array, dtype: ir.DataType) -> Array:
    """Cast scales so that each is finite and above zero afterwards, and none clips more than it did."""
    if dtype != ir.DataType.FLOAT16:
        limits = np.finfo(np.float32)
        return np.asarray(np.clip(scales, limits.smallest_normal, limits.max), np.float32)
    exact = np.clip(scales, 2.0**-24, FP16_MAX)
    half = np.asarray(exact, np.float16)
    return np.where(half < exact, (half.view(np.uint16) + 1).view(np.float16), half)


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """With one scale for each output channel."""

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
