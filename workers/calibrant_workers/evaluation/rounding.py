"""Making a graph round as its engine will.

ONNX Runtime computes most FP16 nodes in FP32 on the CPU, and fuses some on CUDA, and either way it drops the
rounding between them. So the graph is turned into FP32 throughout, with each FP16 value rounded by two Casts.
"""

import onnx_ir as ir

from calibrant_workers.graph.coordinates import MOVING_OPS
from calibrant_workers.graph.tensors import is_op
from calibrant_workers.quantization.fp16 import FLOAT, HALF, widen
from calibrant_workers.quantization.rewriter import Rewriter, input_of

# Their results are FP16 values already, or, behind a DequantizeLinear, are read as the integers themselves.
_EXACT = (*MOVING_OPS - {"Cast"}, "DequantizeLinear", "If", "Loop", "MaxPool", "Relu")


def round_fp16_values(model: ir.Model) -> None:
    """Rewrite in place. Inputs and outputs keep their types."""
    halves = widen(model)
    rewriter = Rewriter(model)
    for value in halves:
        if (node := value.producer()) and isinstance(value.type, ir.TensorType) and not is_op(node, *_EXACT):
            readers = list(value.uses())
            rewriter.take_over(value, rounded(rewriter, value, node.graph), readers)
    rewriter.finish()


def round_if_quantized(model: ir.Model) -> None:
    """For a model that is run as it came: on the CPU, ONNX Runtime 1.22 to 1.27 truncates in an FP16 Q."""
    nodes = (node for node in model.graph.all_nodes() if is_op(node, "QuantizeLinear"))
    if any(input_of(node, 1).dtype == HALF for node in nodes):
        round_fp16_values(model)


def rounded(rewriter: Rewriter, value: ir.Value, inside: ir.Graph | None = None) -> ir.Value:
    half = rewriter.add("Cast", [value], f"{value.name}_half", HALF, inside, to=HALF.value)
    return rewriter.add("Cast", [half], f"{value.name}_rounded", FLOAT, inside, to=FLOAT.value)
