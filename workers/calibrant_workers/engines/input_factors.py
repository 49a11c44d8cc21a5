"""Folding the scalar factor and offset before a convolution into its weight and bias.

TensorRT 8.6 writes scalars into the source of an activation's kernel, and so spends up to a minute compiling
each one that has its own. Activations without them share their kernels.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from calibrant_workers.graph.tensors import is_op, only_consumer
from calibrant_workers.quantization.fp32_nodes import is_outside_fp16
from calibrant_workers.quantization.layers import find_layer
from calibrant_workers.quantization.rewriter import (
    Rewriter,
    constant_of,
    constant_peak,
    input_of,
    is_constant,
)

_MOST_OFFSET = 1  # A greater one may centre the input, and FP16 sums would lose what that gains.
_WEIGHT_SPREAD = 256  # Weights so much under the greatest still have to fit FP16.


def fold_input_factors(model: ir.Model, fp32_nodes: Collection[ir.Node]) -> None:
    """Rewrite in place. Not into a padded convolution, whose zeros would miss the offset."""
    rewriter = Rewriter(model)
    for node in [each for each in model.graph if is_op(each, "Conv")]:
        layer, has_fixed_bias = find_layer(node), all(map(is_constant, filter(None, node.inputs[2:])))
        if layer and not layer.is_padded and has_fixed_bias:
            while _fold_previous(rewriter, node, fp32_nodes):
                pass
    rewriter.finish()


def _fold_previous(rewriter: Rewriter, conv: ir.Node, fp32_nodes: Collection[ir.Node]) -> bool:
    given, weight = input_of(conv, 0), input_of(conv, 1)
    node = given.producer()
    if not (node and is_op(node, "Add", "Mul") and only_consumer(given)) or node in fp32_nodes:
        return False
    source, scalar = sorted(filter(None, node.inputs), key=is_constant)
    if not is_constant(scalar) or constant_of(scalar).size > 1 or source.shape != given.shape:
        return False
    number = float(constant_of(scalar).item())
    if is_op(node, "Mul"):
        peak = constant_peak(weight) * abs(number)
        if is_outside_fp16(peak) or is_outside_fp16(peak / _WEIGHT_SPREAD):
            return False
        conv.replace_input_with(1, rewriter.derive(weight, "scaled", lambda array: array * number))
    else:
        if abs(number) > _MOST_OFFSET:
            return False
        conv.resize_inputs(3)
        sums = constant_of(weight).reshape(len(constant_of(weight)), -1).sum(1)
        bias = sums * np.float32(number) + (constant_of(conv.inputs[2]) if conv.inputs[2] else 0)
        conv.replace_input_with(2, rewriter.constant(f"{conv.name}_offset_bias", bias))
    conv.replace_input_with(0, source)
    rewriter.graph.remove(node, safe=True)
    return True
