"""Matrix products of two axes, for a builder that confuses the others.

TensorRT 8.6 computes attention with the length before the batch, and carries that order on through the next
layers. Where FP16 and INT8 products alternate, one of them then reads its rows in the wrong order. It takes
flattening every product to stop that: only the INT8 ones, or only the one after attention, is not enough.
"""

import numpy as np
import onnx_ir as ir

from calibrant_workers.graph.tensors import is_op
from calibrant_workers.quantization.bias import after_bias
from calibrant_workers.quantization.rewriter import Rewriter, input_of

_INT64 = ir.DataType.INT64


def flatten_products(model: ir.Model) -> None:
    """Rewrite in place each MatMul by a matrix, if the model also has batched ones, as attention's are."""
    products = [node for node in model.graph.all_nodes() if is_op(node, "MatMul")]
    by_matrix = [node for node in products if _is_matrix(input_of(node, 1))]
    if len(by_matrix) == len(products):
        return
    rewriter, flattened = Rewriter(model), dict[tuple[ir.Value, ir.Graph | None], tuple[ir.Value, ir.Value]]()
    for node in by_matrix:
        source, matrix = input_of(node, 0), input_of(node, 1)
        if source.shape is not None and len(source.shape) <= 2:
            continue
        assert matrix.shape is not None
        depth, width = matrix.shape.numpy()
        if (source, node.graph) not in flattened:
            flattened[source, node.graph] = _as_rows(rewriter, source, depth, node.graph)
        rows, leading = flattened[source, node.graph]
        node.replace_input_with(0, rows)
        result = after_bias(node.outputs[0])
        readers, name = list(result.uses()), f"{result.name}_unflattened"
        last = rewriter.constant(f"{name}_width", np.array([width], np.int64))
        shape = rewriter.add("Concat", [leading, last], f"{name}_shape", _INT64, node.graph, axis=0)
        restored = rewriter.add("Reshape", [result, shape], name, result.dtype, node.graph, allowzero=1)
        rewriter.take_over(result, restored, readers)
        result.shape = node.outputs[0].shape = None
    rewriter.finish()


def _is_matrix(value: ir.Value) -> bool:
    return value.shape is not None and len(value.shape) == 2 and value.shape.is_static()


def _as_rows(
    rewriter: Rewriter, source: ir.Value, depth: int, inside: ir.Graph | None
) -> tuple[ir.Value, ir.Value]:
    """Return the rows, and the sizes that they came from. A pair goes after the Reshape, to stay fused."""
    pair = _pair_before(source)
    whole = input_of(pair[0], 0) if pair else source
    shape = rewriter.constant(f"{whole.name}_rows_shape", np.array([-1, depth], np.int64))
    rows = rewriter.add("Reshape", [whole, shape], f"{whole.name}_rows", whole.dtype, inside)
    for node in pair:
        result, attributes = node.outputs[0], {key: each.value for key, each in node.attributes.items()}
        operands = [rows, *node.inputs[1:]]
        rows = rewriter.add(node.op_type, operands, f"{result.name}_rows", result.dtype, inside, **attributes)
    return rows, rewriter.add("Shape", [whole], f"{whole.name}_leading", _INT64, inside, end=-1)


def _pair_before(value: ir.Value) -> list[ir.Node]:
    """The Q and DQ with one scale that give it, if there are such."""
    last = value.producer()
    first = input_of(last, 0).producer() if last and is_op(last, "DequantizeLinear") else None
    if not (first and last and is_op(first, "QuantizeLinear")):
        return []
    scale = input_of(first, 1).const_value
    return [first, last] if scale is not None and scale.size == 1 else []
