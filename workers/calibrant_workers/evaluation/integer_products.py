"""Multiplying INT8 codes as integers, as an engine does. A CPU is quicker at that than at their floats."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from calibrant_workers.graph.tensors import is_op
from calibrant_workers.quantization.fp16 import FLOAT
from calibrant_workers.quantization.rewriter import Rewriter, constant_of, input_of, is_constant

_UINT8 = ir.DataType.UINT8
# Both operands are made unsigned: without VNNI, ONNX Runtime's kernel for signed weights saturates.
_OFFSET = 128


def multiply_as_integers(model: ir.Model) -> None:
    """Rewrite in place each MatMul and plain Conv of a quantized FP32 activation by a quantized weight."""
    products = [node for node in model.graph if _has_integer_form(node)]
    if not products:
        return
    rewriter = Rewriter(model)
    offset = rewriter.constant("unsigned_zero_point", np.uint8(_OFFSET))
    unsigned: dict[ir.Value, ir.Value] = {}
    for node in products:
        (codes, scale), (weight, scales) = (_sources(input_of(node, index)) for index in (0, 1))
        if codes not in unsigned:
            operands = [*_sources(codes), offset]
            unsigned[codes] = rewriter.add("QuantizeLinear", operands, f"{codes.name}_unsigned", _UINT8)
        if weight not in unsigned:
            unsigned[weight] = rewriter.derive(weight, "unsigned", lambda a: a.view("u1") ^ _OFFSET, _UINT8)
        _replace(rewriter, node, [unsigned[codes], unsigned[weight], offset, offset], [scale, scales])
    rewriter.finish()
    RemoveUnusedNodesPass()(model)


def _replace(rewriter: Rewriter, node: ir.Node, operands: list[ir.Value], scales: list[ir.Value]) -> None:
    result, name = node.outputs[0], node.outputs[0].name
    attributes = {key: attribute.value for key, attribute in node.attributes.items()}
    sums = rewriter.add(f"{node.op_type}Integer", operands, f"{name}_sums", ir.DataType.INT32, **attributes)
    value = rewriter.add("Cast", [sums], f"{name}_wide", FLOAT, to=FLOAT.value)
    factors = rewriter.add("Mul", scales, f"{name}_factors", FLOAT)
    shape = np.array([-1] + [1] * (_rank(operands[1]) - 2), np.int64)
    by_channel = rewriter.constant(f"{name}_shape", shape)
    for op, operand in [("Mul", factors), *(("Add", bias) for bias in node.inputs[2:] if bias)]:
        shaped = rewriter.add("Reshape", [operand, by_channel], f"{name}_{op}_by", FLOAT)
        value = rewriter.add(op, [value, shaped], f"{name}_{op}", FLOAT)
    rewriter.take_over(result, value, list(result.uses()))


def _sources(value: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The input and the scale of the Q or DQ that gives it."""
    node = value.producer()
    assert node is not None
    return input_of(node, 0), input_of(node, 1)


def _has_integer_form(node: ir.Node) -> bool:
    """With one scale for the activation, and one for the weight or for each of its output channels."""
    if not is_op(node, "MatMul", "Conv") or node.attributes.get_int("group", 1) != 1:  # Those are slower.
        return False
    left, right = (input_of(node, index).producer() for index in (0, 1))
    if not (left and right and _restores_int8(left) and _restores_int8(right)):
        return False
    quantizing, weight, scales = input_of(left, 0).producer(), input_of(right, 0), input_of(right, 1)
    if not (quantizing and is_op(quantizing, "QuantizeLinear") and _is_symmetric(quantizing)):
        return False
    rank, is_conv = _rank(weight), is_op(node, "Conv")
    axes = (0, -rank) if is_conv else (1, -1)
    return (
        all(_rank(input_of(each, 1)) == 0 for each in (quantizing, left))
        and is_constant(weight)
        and (is_conv or rank == 2)
        and (_rank(scales) == 0 or (_rank(scales) == 1 and right.attributes.get_int("axis", 1) in axes))
    )


def _rank(value: ir.Value) -> int:
    return -1 if value.shape is None else len(value.shape)


def _restores_int8(node: ir.Node) -> bool:
    types = [each and each.dtype for each in node.inputs[:2]]
    return is_op(node, "DequantizeLinear") and types == [ir.DataType.INT8, FLOAT] and _is_symmetric(node)


def _is_symmetric(node: ir.Node) -> bool:
    return all(is_constant(zero) and not constant_of(zero).any() for zero in filter(None, node.inputs[2:]))
