"""The 8-bit number formats, and scales that are safe in the type they are stored in."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from calibrant_workers.quantization.rewriter import Array

FP16_MAX = 65504.0
FP16_SMALLEST_NORMAL = 2.0**-14


@dataclass(frozen=True)
class Grid:
    name: str
    dtype: ir.DataType
    limit: float
    nearest: Callable[[Array], Array]

    def snap(self, scaled: Array) -> Array:
        """Round values that are already divided by their scale."""
        return self.nearest(np.minimum(np.maximum(scaled, -self.limit), self.limit))

    def rounding_errors(self, values: Array, scale: float) -> Array:
        """What rounding takes from each value, with clipping left aside."""
        scaled = (values / np.float32(max(scale, 1e-37))).clip(-self.limit, self.limit)
        errors: Array = scaled - self.nearest(scaled)
        errors *= np.float32(scale)
        return errors


def _nearest_e4m3(values: Array) -> Array:
    return values.astype(ir.DataType.FLOAT8E4M3FN.numpy()).astype(values.dtype)


INT8 = Grid("int8", ir.DataType.INT8, 127, np.rint)
FP8 = Grid("fp8", ir.DataType.FLOAT8E4M3FN, 448, _nearest_e4m3)
GRIDS = {grid.name: grid for grid in (INT8, FP8)}


def storable(scales: Array, dtype: ir.DataType) -> Array:
    """Cast scales so that each is finite and above zero afterwards, and none clips more than it did."""
    if dtype != ir.DataType.FLOAT16:
        limits = np.finfo(np.float32)
        return np.asarray(np.clip(scales, limits.smallest_normal, limits.max), np.float32)
    exact = np.clip(scales, 2.0**-24, FP16_MAX)
    half = np.asarray(exact, np.float16)
    return np.where(half < exact, (half.view(np.uint16) + 1).view(np.float16), half)
