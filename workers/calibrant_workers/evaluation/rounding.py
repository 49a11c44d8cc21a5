"""Making a graph round as its engine will.

ONNX Runtime computes most FP16 nodes in FP32 on the CPU, and fuses some on CUDA, and either way it drops the
rounding between them. So the graph is turned into FP32 throughout, with each FP16 value rounded by two Casts.

TensorRT's FP16 products also keep their running sums in FP16, which costs a model 1 to 3 dB more.
"""

import math

import numpy as np
import onnx_ir as ir

from calibrant_workers.graph.coordinates import MOVING_OPS
from calibrant_workers.graph.tensors import is_op
from calibrant_workers.quantization.fp16 import FLOAT, HALF, widen
from calibrant_workers.quantization.layers import find_layer
from calibrant_workers.quantization.rewriter import Rewriter, input_of

# Their results are FP16 values already, or, behind a DequantizeLinear, are read as the integers themselves.
_EXACT = (*MOVING_OPS - {"Cast"}, "DequantizeLinear", "If", "Loop", "MaxPool", "Relu")
# So many terms add as much noise as the result's own rounding. It is fitted to the real engines of ResNet-50,
# MobileNetV3 and MiniLM; independent terms, rounded 16 at a time, would give 32.
_TERMS_PER_ROUNDING = 64


def round_fp16_values(model: ir.Model, *, sums: bool = False) -> None:
    """Rewrite in place. Inputs and outputs keep their types. `sums` adds the noise of running sums."""
    halves = widen(model)
    rewriter = Rewriter(model)
    for value in halves:
        if (node := value.producer()) and isinstance(value.type, ir.TensorType) and not is_op(node, *_EXACT):
            readers, result = list(value.uses()), rounded(rewriter, value, node.graph)
            if sums and (roundings := _roundings(node)) > 1:
                result = _with_more_error(rewriter, value, result, math.sqrt(roundings))
            rewriter.take_over(value, result, readers)
    rewriter.finish()


def _roundings(node: ir.Node) -> float:
    """Quantized layers have no constant operand, and their sums are in 32 bits."""
    layer = find_layer(node)
    return layer.multiply_adds_per_value / _TERMS_PER_ROUNDING if layer else 0


def _with_more_error(rewriter: Rewriter, exact: ir.Value, result: ir.Value, times: float) -> ir.Value:
    name, inside = f"{exact.name}_summed", exact.graph
    error = rewriter.add("Sub", [result, exact], f"{name}_error", FLOAT, inside)
    factor = rewriter.constant(f"{name}_factor", np.array(times, np.float32))
    greater = rewriter.add("Mul", [error, factor], f"{name}_errors", FLOAT, inside)
    return rewriter.add("Add", [exact, greater], name, FLOAT, inside)


def round_if_quantized(model: ir.Model) -> None:
    """For a model that is run as it came: on the CPU, ONNX Runtime 1.22 to 1.27 truncates in an FP16 Q."""
    nodes = (node for node in model.graph.all_nodes() if is_op(node, "QuantizeLinear"))
    if any(input_of(node, 1).dtype == HALF for node in nodes):
        round_fp16_values(model)


def rounded(rewriter: Rewriter, value: ir.Value, inside: ir.Graph | None = None) -> ir.Value:
    half = rewriter.add("Cast", [value], f"{value.name}_half", HALF, inside, to=HALF.value)
    return rewriter.add("Cast", [half], f"{value.name}_rounded", FLOAT, inside, to=FLOAT.value)
