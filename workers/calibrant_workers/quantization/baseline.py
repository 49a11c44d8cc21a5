"""The FP16 graph that a quantized one is timed against. Only its speed matters, and it is never published."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from calibrant_workers.graph.editing import replace_node
from calibrant_workers.graph.rewrites.branch_layers import restore_branches
from calibrant_workers.graph.tensors import is_op
from calibrant_workers.quantization.algorithms.padding import pad_within
from calibrant_workers.quantization.algorithms.smoothing import is_smoothing
from calibrant_workers.quantization.grids import INT4
from calibrant_workers.quantization.layers import CONVOLUTIONS, MATRIX_PRODUCTS
from calibrant_workers.quantization.rewriter import Rewriter, constant_of, input_of, is_constant, name_of
from calibrant_workers.quantization.scheme import narrow_to_fp16


def quantized_layers(model: ir.Model) -> list[str]:
    """The products that read a constant and an activation, each through a DequantizeLinear, or INT4."""

    def source(value: ir.Value | None) -> ir.Value | None:
        node = value.producer() if value else None
        if node is None or not is_op(node, "DequantizeLinear", "QuantizeLinear", "Transpose"):
            return None
        return source(node.inputs[0]) or (node.inputs[0] if node.op_type != "Transpose" else None)

    products = [node for node in model.graph.all_nodes() if is_op(node, *CONVOLUTIONS, *MATRIX_PRODUCTS)]
    sources = {name_of(node): [source(value) for value in node.inputs[:2]] for node in products}
    return [
        name
        for name, both in sources.items()
        if (all(both) and any(map(is_constant, both)))
        or any(each and each.dtype == INT4.dtype for each in both)
    ]


def to_baseline(model: ir.Model, peaks: Mapping[str, float]) -> None:
    """Take out any Q/DQ, smoothing and Pads of ours, and turn the rest to FP16, in place."""
    rewriter = Rewriter(model)
    for node in list(model.graph.all_nodes()):
        source = node.inputs[0] if node.inputs else None
        if source is None or node.outputs[0].is_graph_output():
            continue
        producer = source.producer()
        if is_smoothing(node):
            replace_node(node, rewriter.add("Identity", [source], "unsmoothed", source.dtype, node.graph))
        elif is_op(node, "DequantizeLinear") and producer and is_op(producer, "QuantizeLinear"):
            node.outputs[0].replace_all_uses_with(input_of(producer, 0))
        elif is_op(node, "DequantizeLinear") and is_constant(source) and is_constant(node.inputs[1]):
            scale = constant_of(node.inputs[1])
            weight = rewriter.derive(
                source, "float", partial(np.multiply, np.float32(scale.mean())), input_of(node, 1).dtype
            )
            node.outputs[0].replace_all_uses_with(weight)
    rewriter.finish()
    RemoveUnusedNodesPass()(model)
    pad_within(model)
    narrow_to_fp16(model, peaks, {})
    restore_branches(model)
