"""Turning the rest of a model that came with its own Q/DQ to FP16."""

from collections.abc import Mapping

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from calibrant_workers.graph.coordinates import MOVING_OPS
from calibrant_workers.graph.tensors import is_op
from calibrant_workers.quantization.fp16 import FLOAT, HALF, convert_to_fp16
from calibrant_workers.quantization.fp32_nodes import settle_fp32_nodes
from calibrant_workers.quantization.grids import FP8, FP16_MAX, INT8, storable
from calibrant_workers.quantization.rewriter import Rewriter, constant_of, input_of, is_constant, name_of

_PAIR = ("QuantizeLinear", "DequantizeLinear")
_LEAST_SCALE = 2.0**-17  # FP16 keeps seven bits of it.


def narrow_around_pairs(model: ir.Model, peaks: Mapping[str, float]) -> dict[str, str]:
    """In place. Return the reason for each node that stays FP32.

    A Cast beside a pair would keep it from fusing, so the pair takes on FP16 instead.
    """
    fp32_nodes = settle_fp32_nodes(model, peaks, beside := _beside_unfit_pairs(model)) | beside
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
    """Whether FP16 holds each of its scales, and all that its codes can stand for."""
    if node is None or not is_op(node, *_PAIR) or not is_constant(node.inputs[1]):
        return False
    scales, is_fp8 = (
        constant_of(node.inputs[1]),
        FP8.dtype in (input_of(node, 0).dtype, node.outputs[0].dtype),
    )
    return bool(scales.min() >= _LEAST_SCALE and scales.max() * (FP8 if is_fp8 else INT8).limit <= FP16_MAX)


def _beside_unfit_pairs(model: ir.Model) -> dict[str, str]:
    """The nodes that feed or read such a pair, which its scales show even where nothing was measured."""
    reasons = {}
    for pair in model.graph:
        if is_op(pair, *_PAIR) and not _fits(pair):
            nodes = [input_of(pair, 0).producer(), *pair.outputs[0].consumers()]
            for node in filter(None, nodes):
                reasons[name_of(node)] = f'FP16 cannot hold the scales of "{pair.name}"'
                if is_op(node, *MOVING_OPS):
                    nodes += node.outputs[0].consumers()
    return reasons
