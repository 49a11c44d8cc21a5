"""Which nodes must stay FP32 when the rest of a graph turns to FP16.

These rules rest on measured peaks and on what the graph alone shows. They cover what the evaluation samples
may lack, such as padding, on which a mask overflows, or a late position.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from calibrant_workers.graph.coordinates import MOVING_OPS, coordinate_nodes
from calibrant_workers.graph.rewrites.attention_steps import spell_out_attention
from calibrant_workers.graph.rewrites.branch_layers import idle_nodes
from calibrant_workers.graph.tensors import FLOAT_TYPES, is_op, with_inner
from calibrant_workers.quantization.grids import FP16_MAX, FP16_SMALLEST_NORMAL
from calibrant_workers.quantization.layers import ALL_PRODUCTS, CONVOLUTIONS
from calibrant_workers.quantization.rewriter import (
    constant_of,
    constant_peak,
    input_of,
    is_constant,
    name_of,
    peak,
)

OVERFLOW_MARGIN = 4
_EXTREME = "it has a constant that FP16 cannot hold"
_PRODUCTS = (*CONVOLUTIONS, *ALL_PRODUCTS)
# Their results can leave FP16's range, or its precision, on ordinary input.
_WIDENING = {"CumSum", "Exp", "Pow", "ReduceProd", "ReduceSum", "ReduceSumSquare"}
# They pass an extreme value on, where Softmax, a comparison or a normalisation absorbs it.
_EXACT_IN_FP16 = 2048
CARRYING = {
    *("Abs", "Add", "Cast", "Concat", "Div", "Expand", "Flatten", "Gather", "Identity", "Max", "Min", "Mul"),
    *("Neg", "Pad", "ReduceMax", "ReduceMean", "ReduceMin", "Reshape", "Slice", "Split", "Sqrt", "Squeeze"),
    *("ScatterND", "Sub", "Sum", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where"),
}


def settle_fp32_nodes(
    model: ir.Model, peaks: Mapping[str, float], unsafe: Mapping[str, str]
) -> dict[str, str]:
    """With those that are `unsafe`. TensorRT-RTX has no Attention in FP32, so such a one is spelt out."""
    reasons = {**unsafe, **find_fp32_nodes(model.graph, peaks)}
    if not (whole := [node for node in model.graph if node.name in reasons and is_op(node, "Attention")]):
        return reasons
    origins = spell_out_attention(model, whole).items()
    # Measurement does not show which of its steps suffered.
    steps = {name_of(step): unsafe[name_of(node)] for step, node in origins if node.name in unsafe}
    return reasons | steps | find_fp32_nodes(model.graph, peaks)


def find_fp32_nodes(graph: ir.Graph, peaks: Mapping[str, float]) -> dict[str, str]:
    """Return the reason by node name. `peaks` holds greatest finite magnitudes, where they were measured."""
    unmeasured = (node for node in idle_nodes(graph, peaks) if node.op_type not in ALL_PRODUCTS)
    reasons = dict.fromkeys(map(name_of, unmeasured), "no sample took its branch")
    suspect: set[ir.Value | None] = set()
    from_integers: set[ir.Value] = set()  # Computed from sizes, positions and indices alone.
    with_integers: set[ir.Value] = set()  # Holding such values, perhaps beside others.
    coordinates = set(coordinate_nodes(graph))
    for node in graph:
        inputs = [value for value in node.inputs if value is not None]
        extreme_constant = _has_extreme_constant(node)
        widens = node.op_type in _WIDENING or _squares(node) or _accumulates(node)
        carried = inputs[:1] if node.op_type == "Div" else inputs
        if widens or (
            node.op_type in (*CARRYING, "ConstantOfShape") and (extreme_constant or suspect & {*carried})
        ):
            suspect.update(node.outputs)
        if all(is_constant(v) or v in from_integers or _is_index(v) for v in inputs):
            if node.op_type not in (*_PRODUCTS, "DequantizeLinear") and not _is_lookup(node):
                from_integers.update(node.outputs)
                with_integers.update(node.outputs)
        elif node.op_type in MOVING_OPS and any(v in with_integers and _is_float(v) for v in inputs):
            with_integers.update(node.outputs)

        # Of control flow, only what goes in and comes out is measured, and that decides for all of it.
        whole = list(with_inner(node))
        touched = [name_of(value) for each in whole for value in (*each.inputs, *each.outputs) if value]
        reasons |= {name_of(inner): _EXTREME for inner in whole[1:] if _has_extreme_constant(inner)}
        if unsafe := next((name for name in touched if is_outside_fp16(peaks.get(name, 0))), None):
            reasons |= dict.fromkeys(map(name_of, whole), f'"{unsafe}" peaks at {peaks[unsafe]:.3g}')
        elif extreme_constant:
            reasons[name_of(node)] = _EXTREME
        elif node.op_type in _PRODUCTS:
            continue
        elif widens or (suspect & {*inputs} and node.op_type != "Shape"):
            reasons[name_of(node)] = "it handles a mask, a power or a sum, which may leave FP16's range"
        elif not any(map(_is_float, (*inputs, *node.outputs))) or node.op_type in ("Shape", "Size"):
            continue
        elif node.outputs[0] in with_integers:
            reasons[name_of(node)] = "it handles sizes, positions or indices, which FP16 would round"
        elif node in coordinates:
            reasons[name_of(node)] = "it computes an angle or a coordinate, which FP16 would round"
    return reasons


def is_outside_fp16(magnitude: float) -> bool:
    return magnitude > FP16_MAX / OVERFLOW_MARGIN or 0 < magnitude < FP16_SMALLEST_NORMAL


def _is_float(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.FLOAT


def _is_index(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_integer() and value.dtype.itemsize > 1


def _is_lookup(node: ir.Node) -> bool:
    """An embedding's rows are ordinary values, whatever chose them, unlike those of a table of ids."""
    if not node.op_type.startswith("Gather") or not is_constant(node.inputs[0]):
        return False
    table = input_of(node, 0)
    if table.dtype not in FLOAT_TYPES:
        return True
    return constant_peak(table) <= _EXACT_IN_FP16 or bool((constant_of(table) % 1).any())


def _squares(node: ir.Node) -> bool:
    return node.op_type == "Mul" and node.inputs[0] is node.inputs[1]


def _accumulates(node: ir.Node) -> bool:
    """ONNX Runtime also has no FP16 kernel for a scatter that takes the least or the greatest."""
    return node.op_type.startswith("Scatter") and node.attributes.get_string("reduction", "none") != "none"


def _only_products_read(node: ir.Node) -> bool:
    result = node.outputs[0]
    return not result.is_graph_output() and all(each.op_type in _PRODUCTS for each in result.consumers())


def _has_extreme_constant(node: ir.Node) -> bool:
    if node.op_type == "Clip":  # Its bounds saturate harmlessly.
        return False
    constants = {
        index: (constant_peak(value), value.const_value.size)
        for index, value in enumerate(node.inputs)
        if value and value.const_value is not None and is_constant(value) and _is_float(value)
    }
    if node.op_type == "ConstantOfShape" and "value" in node.attributes:
        filling = node.attributes["value"].as_tensor().numpy()
        constants = {0: (peak(filling), 1)} if filling.dtype == np.float32 else {}
    for index, (magnitude, size) in constants.items():
        # A tiny epsilon or factor matters; a tiny bias does not, after a product or before one.
        is_added = node.op_type == "Add"
        is_bias = (is_added or index == 2) if size > 1 else is_added and _only_products_read(node)
        if magnitude > FP16_MAX or (0 < magnitude < FP16_SMALLEST_NORMAL and not is_bias):
            return True
    return False
