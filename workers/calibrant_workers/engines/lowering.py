"""Rewriting a graph for TensorRT 8.6, which reads opset 17 and has no strong typing.

The graph turns FP32 throughout, and the builder's FP16 flag narrows it again, but for the nodes that were
FP32. Its parser skips attributes that it does not know, so whatever cannot be respelt is refused here.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from calibrant_workers.arrays import Array
from calibrant_workers.engines.input_factors import fold_input_factors
from calibrant_workers.engines.newer_operators import (
    OPSET,
    drop_newer_attributes,
    expand_newer_operators,
    lacking,
    refuse,
)
from calibrant_workers.graph.editing import replace_node
from calibrant_workers.graph.rewrites.opset import opset_of
from calibrant_workers.graph.rewrites.shapes import infer_shapes
from calibrant_workers.graph.tensors import all_values, is_foreign, is_op
from calibrant_workers.quantization.flat_products import flatten_products
from calibrant_workers.quantization.fp16 import FLOAT, HALF, widen
from calibrant_workers.quantization.lone_factors import offset_lone_factors
from calibrant_workers.quantization.mild_masks import soften_masks
from calibrant_workers.quantization.rewriter import Rewriter, constant_of, input_of, is_constant, name_of

FP32_NODES = "calibrant.fp32_nodes"  # In the model's metadata, as JSON, for other builds of the same file.
_IR_VERSION = 8
_PAIR = ("QuantizeLinear", "DequantizeLinear")
_TYPES = {"BOOL", "DOUBLE", "FLOAT", "FLOAT16", "INT8", "INT32", "INT64", "UINT8"}
_INT64 = ir.DataType.INT64


@dataclass(frozen=True)
class Lowered:
    """What the graph no longer says, and so the builder has to be told."""

    has_fp16: bool
    has_int8: bool
    stays_fp32: dict[str, bool]  # By the output of every node.
    nodes: list[tuple[str, str]]  # Names and operators, since the parser's errors give only a number.


def lower(model: ir.Model) -> Lowered:
    """Rewrite in place."""
    for value in all_values(model):
        if value.dtype is not None and value.dtype.name not in _TYPES:
            raise lacking(f'has no type {value.dtype.name.lower()}, which "{value.name}" has')
    infer_shapes(model)
    expand_newer_operators(model)
    offset_lone_factors(model)  # The graph may be a user's own.
    if has_int8 := any(is_op(node, *_PAIR) for node in model.graph.all_nodes()):
        flatten_products(model)
    rewriter = Rewriter(model)
    for node in list(model.graph.all_nodes()):
        if not node.domain and not is_foreign(node):
            _RESPELT.get(node.op_type, lambda *_: None)(rewriter, node)
            drop_newer_attributes(node, opset_of(model))
    rewriter.finish()

    has_fp16 = any(value.dtype == HALF for value in all_values(model))
    fp32_nodes = {node for node in model.graph.all_nodes() if has_fp16 and _computes_in_fp32(node)}
    _widen(model)
    fold_input_factors(model, fp32_nodes)
    if has_fp16 and has_int8:
        soften_masks(model)
    for node in list(model.graph.all_nodes()):
        if is_op(node, "DequantizeLinear") and is_constant(node.inputs[0]):
            _quantize_weight_again(rewriter, node)
    rewriter.finish()
    RemoveUnusedNodesPass()(model)
    nodes = list(model.graph.all_nodes())
    model.opset_imports[""], model.ir_version = OPSET, _IR_VERSION
    model.metadata_props[FP32_NODES] = json.dumps([node.name for node in nodes if node in fp32_nodes])
    return Lowered(
        has_fp16,
        has_int8,
        {name_of(value): node in fp32_nodes for node in nodes for value in node.outputs},
        [(name_of(node), node.op_type) for node in model.graph],
    )


def _reduce(rewriter: Rewriter, node: ir.Node) -> None:
    axes = node.inputs[1] if len(node.inputs) > 1 else None
    if axes is not None and not is_constant(axes):
        raise refuse(node, "whose axes are not constant")
    if axes is not None and (numbers := constant_of(axes).tolist()):
        node.attributes["axes"] = ir.AttrInt64s("axes", numbers)
        node.attributes.pop("noop_with_empty_axes", None)
    node.resize_inputs(1)


def _split(rewriter: Rewriter, node: ir.Node) -> None:
    """The parser makes equal parts, where opset 18 lets the last be smaller."""
    if node.attributes.pop("num_outputs", None) is None:
        return
    shape, parts = input_of(node, 0).shape, len(node.outputs)
    size = shape[node.attributes.get_int("axis", 0)] if shape else None
    if isinstance(size, int) and size % parts:
        sizes = np.diff(np.minimum(np.arange(parts + 1) * -(-size // parts), size))
        node.resize_inputs(2)
        node.replace_input_with(1, rewriter.constant(f"{node.name}_sizes", sizes))


def _shape(rewriter: Rewriter, node: ir.Node) -> None:
    """The parser ignores `start` and `end`."""
    if node.attributes:
        ends = node.attributes.get_int("start", 0), node.attributes.get_int("end", np.iinfo(np.int32).max)
        node.attributes.clear()
        whole = rewriter.add("Shape", node.inputs, f"{node.name}_whole", _INT64, node.graph)
        operands = [whole, *(rewriter.constant(f"{node.name}_end", np.int64([each])) for each in ends)]  # type: ignore[arg-type]
        _rewire(node, "Slice", *operands)


def _pad(rewriter: Rewriter, node: ir.Node) -> None:
    if len(node.inputs) < 4 or node.inputs[3] is None:
        return
    shape = input_of(node, 0).shape
    if shape is None or not (is_constant(node.inputs[1]) and is_constant(node.inputs[3])):
        raise refuse(node, "which pads chosen axes by amounts that are not constant")
    pads = np.zeros((2, len(shape)), np.int64)
    pads[:, constant_of(node.inputs[3])] = constant_of(node.inputs[1]).reshape(2, -1)
    _rewire(node, "Pad", node.inputs[0], rewriter.constant(f"{node.name}_pads", pads.ravel()), node.inputs[2])


def _layer_norm(rewriter: Rewriter, node: ir.Node) -> None:
    """The builder wants a bias of the scale's shape."""
    if (len(node.inputs) < 3 or node.inputs[2] is None) and is_constant(scale := input_of(node, 1)):
        _rewire(node, node.op_type, node.inputs[0], scale, rewriter.derive(scale, "no_bias", np.zeros_like))


def _instance_norm(rewriter: Rewriter, node: ir.Node) -> None:
    """As it is, the parser makes it a plugin, which needs cuDNN 8."""
    source, *factors = node.inputs
    if source is not None and source.shape is not None and all(map(is_constant, factors)):
        spread = (-1, *[1] * (len(source.shape) - 2))
        by_channel = [rewriter.constant(name_of(each), constant_of(each).reshape(spread)) for each in factors]
        _rewire(node, "LayerNormalization", source, *by_channel)
        node.attributes["axis"] = ir.AttrInt64("axis", 2)


def _pair(rewriter: Rewriter, node: ir.Node) -> None:
    """The parser needs a zero point, and its default axis is not ONNX's."""
    node.attributes["axis"] = ir.AttrInt64("axis", node.attributes.get_int("axis", 1))
    for name in ("output_dtype", "precision"):
        node.attributes.pop(name, None)
    if len(node.inputs) < 3 or node.inputs[2] is None:
        zeros = np.zeros(constant_of(node.inputs[1]).shape, np.int8)
        _rewire(node, node.op_type, *node.inputs[:2], rewriter.constant(f"{node.name}_zero_point", zeros))


def _convolution(rewriter: Rewriter, node: ir.Node) -> None:
    """The parser cannot tell the kernel's shape from a weight behind a DQ."""
    if (shape := input_of(node, 1).shape) is not None and shape.is_static():
        node.attributes["kernel_shape"] = ir.AttrInt64s("kernel_shape", shape.numpy()[2:])


def _grid_sample(rewriter: Rewriter, node: ir.Node) -> None:
    if (mode := node.attributes.get_string("mode")) in ("linear", "cubic"):
        node.attributes["mode"] = ir.AttrString("mode", f"bi{mode}")


def _trilu(rewriter: Rewriter, node: ir.Node) -> None:
    """The parser's default is the other triangle."""
    node.attributes["upper"] = ir.AttrInt64("upper", node.attributes.get_int("upper", 1))


def _scatter(rewriter: Rewriter, node: ir.Node) -> None:
    if (reduction := node.attributes.get_string("reduction", "none")) != "none":
        raise refuse(node, f"since it has reduction = {reduction}")


def _rewire(node: ir.Node, op_type: str, *inputs: ir.Value | None) -> None:
    node.op_type = op_type
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
_RESPELT: dict[str, Callable[[Rewriter, ir.Node], None]] = {
    **{f"Reduce{each}": _reduce for each in _REDUCTIONS},
    **dict.fromkeys(_PAIR, _pair),
    **dict.fromkeys(("Conv", "ConvTranspose"), _convolution),
    **dict.fromkeys(("ScatterElements", "ScatterND"), _scatter),
    "GridSample": _grid_sample,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "Pad": _pad,
    "Shape": _shape,
    "Split": _split,
    "Trilu": _trilu,
}


def _computes_in_fp32(node: ir.Node) -> bool:
    """Not one that a pair makes INT8, nor control flow, whose own nodes answer for it."""
    is_paired = is_op(node, *_PAIR) or any(is_op(each, "DequantizeLinear") for each in node.predecessors())
    if is_paired or is_op(node, "If", "Loop", "Scan", "Shape", "Size"):
        return False
    types = {value.dtype for value in (*node.inputs, *node.outputs) if value is not None}
    return FLOAT in types and HALF not in types


def _widen(model: ir.Model) -> None:
    """A Cast to FP32 would stand between layers that fuse, and so goes where it no longer converts."""
    widen(model)
    for node in list(model.graph.all_nodes()):
        if not is_op(node, "Cast") or {input_of(node, 0).dtype, node.outputs[0].dtype} != {FLOAT}:
            continue
        source, result = input_of(node, 0), node.outputs[0]
        if not result.is_graph_output():
            result.replace_all_uses_with(source)
        elif source.producer() and source.graph is node.graph and not source.is_graph_output():
            replace_node(node, source)


def _quantize_weight_again(rewriter: Rewriter, node: ir.Node) -> None:
    """The builder takes weights only as floats behind a Q, and fuses a pair into just one layer."""
    codes, scale, zero = (input_of(node, index) for index in range(3))
    axis = node.attributes.get_int("axis", 1)
    restore = partial(_dequantized, constant_of(scale), axis)
    for reader, index in list(node.outputs[0].uses()):
        name, inside = f"{codes.name}_for_{reader.name}", node.graph
        weight = rewriter.derive(codes, "float", restore, FLOAT)
        again = rewriter.add("QuantizeLinear", [weight, scale, zero], name, codes.dtype, inside, axis=axis)
        restored = rewriter.add("DequantizeLinear", [again, scale, zero], name, FLOAT, inside, axis=axis)
        reader.replace_input_with(index, restored)


def _dequantized(scale: Array, axis: int, codes: Array) -> Array:
    shape = [-1 if each == axis % codes.ndim else 1 for each in range(codes.ndim)]
    return np.asarray(codes * scale.reshape(shape))
