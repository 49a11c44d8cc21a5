"""Attention masks that FP16 holds, for a builder that cannot be made to keep them in FP32.

TensorRT 8.6 runs a quantized transformer as one layer, all in FP16 whatever it is told. A mask of -3.4e38
then turns every score into NaN.
"""

import numpy as np
import onnx_ir as ir

from calibrant_workers.arrays import Array
from calibrant_workers.graph.tensors import FLOAT_TYPES, is_op
from calibrant_workers.quantization.fp32_nodes import CARRYING, OVERFLOW_MARGIN
from calibrant_workers.quantization.grids import FP16_MAX
from calibrant_workers.quantization.rewriter import constant_of, is_constant

_MILD = -1e4  # BERT's own. A few of them still add up within FP16.


def soften_masks(model: ir.Model) -> None:
    """Raise each huge negative constant that reaches a Softmax with no product on the way."""
    pending = [node.inputs[0] for node in model.graph.all_nodes() if is_op(node, "Softmax")]
    seen: set[ir.Value] = set()
    while pending:
        value = pending.pop()
        if value is None or value in seen or value.dtype not in FLOAT_TYPES:
            continue
        seen.add(value)
        node = value.producer()
        if is_constant(value):
            value.const_value = ir.Tensor(_softened(constant_of(value)), name=value.name)
        elif node and is_op(node, "ConstantOfShape") and "value" in node.attributes:
            filling = _softened(node.attributes["value"].as_tensor().numpy())
            node.attributes["value"] = ir.AttrTensor("value", ir.Tensor(filling))
        elif node and is_op(node, *CARRYING):
            pending += node.inputs


def _softened(array: Array) -> Array:
    return np.where(array < -FP16_MAX / OVERFLOW_MARGIN, array.dtype.type(_MILD), array)
