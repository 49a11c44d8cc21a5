"""Adding a constant to a layer's result, in its own bias wherever it has one."""

import numpy as np
import onnx_ir as ir

from calibrant_workers.arrays import Array
from calibrant_workers.graph.tensors import is_op, only_consumer
from calibrant_workers.quantization.layers import Layer
from calibrant_workers.quantization.matrices import as_matrix, per_column
from calibrant_workers.quantization.rewriter import Rewriter, constant_of, input_of, is_constant


def add_bias(rewriter: Rewriter, layer: Layer, amounts: Array) -> None:
    """`amounts` has one value for each output channel, in the units of input times weight."""
    node = rewriter.nodes[layer.name]
    dtype = input_of(node, layer.weight_index).dtype
    assert dtype is not None
    amounts = (amounts * node.attributes.get_float("alpha", 1)).astype(dtype.numpy())
    if layer.op != "MatMul" and node.attributes.get_float("beta", 1) == 1:
        if len(node.inputs) < 3 or node.inputs[2] is None:
            node.resize_inputs(3)
            node.replace_input_with(2, rewriter.constant(f"{layer.name}_bias", amounts))
            return
        if add_to_constant(rewriter, node, 2, amounts):
            return
    if layer.op == "Conv":
        amounts = amounts.reshape(-1, *[1] * (len(layer.weight_shape) - 2))
    result = node.outputs[0]
    follower = only_consumer(result)
    if (
        follower
        and follower.op_type == "Add"
        and any(add_to_constant(rewriter, follower, i, amounts) for i in (0, 1))
    ):
        return
    readers = list(result.uses())
    bias = rewriter.constant(f"{layer.name}_bias", amounts)
    rewriter.take_over(result, rewriter.add("Add", [result, bias], f"{layer.output}_biased", dtype), readers)


def bias_of(layer: Layer, node: ir.Node) -> Array | float:
    """What `add_bias` would add to, by output channel; 0 where that is not one plain vector."""
    holder = only_consumer(node.outputs[0]) if layer.op == "MatMul" else node
    operands = (
        holder.inputs[2:] if holder is node else holder.inputs if holder and is_op(holder, "Add") else ()
    )
    biases = (constant_of(each).ravel() for each in operands if is_constant(each))
    return next((each for each in biases if each.size == layer.output_channels), 0)


def response(rewriter: Rewriter, layer: Layer, offsets: Array) -> Array:
    """What an offset in each channel of its input adds to the result of a layer that does not pad."""
    matrix = as_matrix(layer, layer.weight(rewriter.nodes[layer.name]))
    return np.asarray(np.einsum("gok,gk->go", matrix, per_column(layer, offsets)).ravel())


def add_to_constant(rewriter: Rewriter, node: ir.Node, index: int, amounts: Array) -> bool:
    """Return whether the node has a constant there."""
    if index >= len(node.inputs) or not is_constant(node.inputs[index]):
        return False
    old = constant_of(node.inputs[index])
    total = np.asarray(old + amounts, old.dtype)
    node.replace_input_with(index, rewriter.constant(f"{input_of(node, index).name}_adjusted", total))
    return True


def after_bias(product: ir.Value) -> ir.Value:
    """The result of the Add of a constant vector, where that alone reads a product, and else the product."""
    reader = only_consumer(product)
    if reader is None or not is_op(reader, "Add"):
        return product
    adds_bias = any(is_constant(each) and len(each.shape or ()) == 1 for each in filter(None, reader.inputs))
    return reader.outputs[0] if adds_bias else product
