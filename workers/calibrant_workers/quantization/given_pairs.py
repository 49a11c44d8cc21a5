"""Turning the rest of a model that came with its own Q/DQ to FP16."""

from collections.abc import Mapping

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from calibrant_workers.graph.tensors import is_op
from calibrant_workers.quantization.fp16 import FLOAT, HALF, convert_to_fp16
from calibrant_workers.quantization.fp32_nodes import find_fp32_nodes
from calibrant_workers.quantization.grids import FP16_MAX, storable
from calibrant_workers.quantization.rewriter import Rewriter, constant_of, input_of, is_constant

_PAIR = ("QuantizeLinear", "DequantizeLinear")
_LEAST_SCALE = 2.0**-17  # FP16 keeps seven bits of it.


def narrow_around_pairs(model: ir.Model, peaks: Mapping[str, float]) -> dict[str, str]:
    """In place. Return the reason for each node that stays FP32.

    A Cast beside a pair would keep it from fusing, so the pair takes on FP16 instead.
    """
    fp32_nodes = find_fp32_nodes(model.graph, peaks)
    convert_to_fp16(model, fp32_nodes)
    rewriter = Rewriter(model)

    def in_fp16(node: ir.Node, source: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        name = f"{node.outputs[0].name}_fp16"
        scale = rewriter.constant(f"{name}_scale", storable(constant_of(node.inputs[1]), HALF))
        attributes = {key: each.value for key, each in node.attributes.items() if not _names_fp32(each)}
        return rewriter.add(node.op_type, [source, scale, *node.inputs[2:]], name, dtype, **attributes)

    for cast in list(model.graph):
        if not (restoring := _behind(cast.outputs[0], HALF)) or not _fits(node := restoring.producer()):
            continue
        assert node is not None
        codes = input_of(node, 0)
        quantizing = codes.producer()
        if quantizing and is_op(quantizing, "QuantizeLinear") and _fits(quantizing):
            half = _behind(input_of(quantizing, 0), FLOAT)
            codes = in_fp16(quantizing, half, codes.dtype) if half and half.dtype == HALF else codes
        rewriter.take_over(cast.outputs[0], in_fp16(node, codes, HALF), list(cast.outputs[0].uses()))
    rewriter.finish()
    RemoveUnusedNodesPass()(model)
    return {name: why for name, why in fp32_nodes.items() if not is_op(rewriter.nodes.get(name), *_PAIR)}


def _behind(value: ir.Value, dtype: ir.DataType) -> ir.Value | None:
    """What was cast to give this value, if it has that type."""
    node = value.producer()
    return node.inputs[0] if node and is_op(node, "Cast") and value.dtype == dtype else None


def _names_fp32(attribute: ir.Attr) -> bool:
    return attribute.name in ("output_dtype", "precision") and attribute.value == FLOAT.value


def _fits(node: ir.Node | None) -> bool:
    if node is None or not is_op(node, *_PAIR) or not is_constant(node.inputs[1]):
        return False
    return bool(_LEAST_SCALE <= constant_of(node.inputs[1]).max() <= FP16_MAX)
