"""Weights that were pruned to two in every four, for which GPUs from sm80 have faster kernels."""

import numpy as np
import onnx_ir as ir

from calibrant_workers.arrays import Array
from calibrant_workers.graph.weights import is_weight
from calibrant_workers.quantization.rewriter import constant_of

_GROUP, _KEPT = 4, 2


def has_sparse_weights(model: ir.Model) -> bool:
    """Floats or codes, along any axis: the builder sees for itself which layers can gain."""
    weights = (each for each in model.graph.initializers.values() if is_weight(each.const_value))
    return any(_is_sparse(constant_of(each)) for each in weights if len(each.shape or ()) > 1)


def _is_sparse(weight: Array) -> bool:
    if not 0 < np.count_nonzero(kept := weight != 0) <= weight.size * _KEPT // _GROUP:
        return False
    axes = [axis for axis, size in enumerate(weight.shape) if size % _GROUP == 0]
    return any(np.moveaxis(kept, axis, -1).reshape(-1, _GROUP).sum(1).max() <= _KEPT for axis in axes)
