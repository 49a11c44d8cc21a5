"""Keep int8 and uint8 at a model's edges only, which is the one place where TensorRT takes them.

Inside, the same whole numbers travel as floats, which hold them exactly even in FP16. A uint8 is widened and
narrowed by a Cast. To classic TensorRT an int8 is a quantized type, so it takes Q/DQ with a scale of 1.
Arithmetic runs in int32 and wraps around as 8 bits do. Tensors that a QuantizeLinear makes are left alone.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from calibrant_workers.graph.editing import Editor, replace_node
from calibrant_workers.graph.tensors import is_op

EIGHT_BIT = (ir.DataType.INT8, ir.DataType.UINT8)

# Each result is one of the operands' values, or is not 8-bit at all.
_SELECTING = frozenset({
    "ArgMax", "ArgMin", "Clip", "Concat", "DepthToSpace", "Equal", "Expand", "Flatten", "Gather",
    "GatherElements", "GatherND", "Greater", "GreaterOrEqual", "Identity", "Less", "LessOrEqual", "Max",
    "MaxPool", "Min", "NonZero", "Pad", "ReduceMax", "ReduceMin", "Relu", "Reshape", "ReverseSequence",
    "Shape", "Sign", "Size", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "TopK", "Transpose",
    "Trilu", "Unsqueeze", "Where",
})  # fmt: skip
_ARITHMETIC = frozenset({"Abs", "Add", "Div", "Mod", "Mul", "Neg", "Sub"})


def widen_eight_bit(model: ir.Model) -> None:
    """Needs inferred types. Leaves unused nodes behind."""
    widener = _Widener(model)
    for node in list(model.graph.all_nodes()):
        if is_op(node, "DequantizeLinear"):
            widener.rewrite_dequantize(node)
        elif not node.domain and _touches_eight_bit(node) and not any(map(is_quantized, node.inputs)):
            widener.rewrite(node)


def is_quantized(value: ir.Value | None) -> bool:
    """Whether an 8-bit tensor comes from a QuantizeLinear of the model's own."""
    if value is None or value.dtype not in EIGHT_BIT or (node := value.producer()) is None:
        return False
    if is_op(node, "QuantizeLinear"):
        return not node.meta.get("narrows")
    return any(map(is_quantized, node.inputs))


def _touches_eight_bit(node: ir.Node) -> bool:
    return any(value is not None and value.dtype in EIGHT_BIT for value in (*node.inputs, *node.outputs))


def _only_selects(node: ir.Node) -> bool:
    if node.op_type == "Resize":
        return node.attributes.get_string("mode", "nearest") == "nearest"
    if node.op_type in ("ScatterElements", "ScatterND"):
        return node.attributes.get_string("reduction", "none") in ("none", "max", "min")
    return node.op_type in _SELECTING


class _Widener:
    def __init__(self, model: ir.Model) -> None:
        self._editor, self._main_graph = Editor(model), model.graph
        self._wide: dict[ir.Value, ir.Value] = {}
        self._renamed: set[ir.Value] = set()

    def rewrite(self, node: ir.Node) -> None:
        if node.op_type in ("Cast", "CastLike"):
            self._rewrite_cast(node)
        elif node.op_type in _ARITHMETIC:
            operands = [
                self._add(node, "Cast", self._widened(v), to=ir.DataType.INT32) for v in node.inputs if v
            ]
            self._replace_by_wrapped(node, self._add(node, node.op_type, *operands, **node.attributes))
        elif _only_selects(node):
            for index, value in enumerate(node.inputs):
                if value is not None and value.dtype in EIGHT_BIT:
                    node.replace_input_with(index, self._widened(value))
            for value in node.outputs:
                if value.dtype in EIGHT_BIT:
                    self._make_wide(node, value)

    def rewrite_dequantize(self, node: ir.Node) -> None:
        """Bytes sent to the engine may have any scale and zero point: spell the arithmetic out."""
        source, scale, zero = (*node.inputs, None)[:3]
        if source is None or scale is None or scale.const_value is None or scale.const_value.size != 1:
            return
        if source.dtype not in EIGHT_BIT or not (source.is_graph_input() or source in self._wide):
            return
        if zero is not None and zero.const_value is None:
            return
        shift = zero.const_value.numpy().item() if zero is not None and zero.const_value is not None else 0
        if source.dtype == ir.DataType.INT8 and not shift:
            return
        result = self._add(node, "Sub", self._widened(source), np.float32(shift))
        result = self._add(node, "Mul", result, np.float32(scale.const_value.numpy().item()))
        if scale.dtype != ir.DataType.FLOAT:
            result = self._add(node, "Cast", result, to=scale.dtype)
        replace_node(node, result)

    def _rewrite_cast(self, node: ir.Node) -> None:
        source, output = node.inputs[0], node.outputs[0]
        assert source is not None
        floats = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
        if (
            node.op_type == "Cast"
            and node.graph is self._main_graph
            and (
                (source.dtype == ir.DataType.UINT8 and source.is_graph_input() and output.dtype in floats)
                or (source.dtype in floats and output.dtype == ir.DataType.UINT8 and not output.uses())
            )
        ):
            return
        wide = self._widened(source) if source.dtype in EIGHT_BIT else source
        if output.dtype in EIGHT_BIT:
            self._replace_by_wrapped(node, self._add(node, "Cast", wide, to=ir.DataType.INT32))
        elif output.dtype == wide.dtype and self._can_rename(wide, node):
            self._renamed.add(wide)
            replace_node(node, wide)
        else:
            replace_node(node, self._add(node, "Cast", wide, to=output.dtype))

    def _can_rename(self, wide: ir.Value, node: ir.Node) -> bool:
        is_ours = wide.producer() is not None and wide in self._wide.values()
        return is_ours and wide.graph is node.graph and wide not in self._renamed

    def _replace_by_wrapped(self, node: ir.Node, whole: ir.Value) -> None:
        lowest = np.int32(-128 if node.outputs[0].dtype == ir.DataType.INT8 else 0)
        wrapped = self._add(
            node, "Mod", self._add(node, "Sub", whole, lowest) if lowest else whole, np.int32(256)
        )
        wrapped = self._add(node, "Add", wrapped, lowest) if lowest else wrapped
        result = self._add(node, "Cast", wrapped, to=ir.DataType.FLOAT)
        cast = result.producer()
        assert cast is not None
        replace_node(node, result)
        self._make_wide(cast, result)

    def _make_wide(self, node: ir.Node, value: ir.Value) -> None:
        """Turn a node's output into a float, and narrow that again for whatever still needs 8 bits."""
        name, dtype = value.name, value.dtype
        if dtype == ir.DataType.INT8:
            narrowing = self._editor.node(f"{name}", "QuantizeLinear", [None, np.float32(1), np.int8(0)])
            narrowing.meta["narrows"] = True
        else:
            narrowing = self._editor.node(f"{name}", "Cast", [None], to=dtype)
        node.append(narrowing)
        narrow = narrowing.outputs[0]
        value.replace_all_uses_with(narrow, replace_graph_outputs=True)
        narrowing.replace_input_with(0, value)
        narrow.name, narrow.type, narrow.shape = name, value.type, value.shape
        value.name, value.type = self._editor.unique(f"{name}_float"), ir.TensorType(ir.DataType.FLOAT)
        self._wide[narrow] = value

    def _widened(self, value: ir.Value) -> ir.Value:
        if value in self._wide:
            return self._wide[value]
        if value.const_value is not None:
            wide = self._editor.constant(f"{value.name}_float", value.const_value.numpy().astype(np.float32))
        else:
            if value.dtype == ir.DataType.INT8:
                node = self._editor.node(
                    f"{value.name}", "DequantizeLinear", [value, np.float32(1), np.int8(0)]
                )
            else:
                node = self._editor.node(f"{value.name}", "Cast", [value], to=ir.DataType.FLOAT)
            assert value.graph is not None
            if (producer := value.producer()) is None:
                value.graph[0].prepend(node)
            else:
                producer.append(node)
            wide = node.outputs[0]
            wide.type, wide.shape = ir.TensorType(ir.DataType.FLOAT), value.shape
        self._wide[value] = wide
        return wide

    def _add(self, before: ir.Node, op_type: str, *operands: Any, **attributes: Any) -> ir.Value:
        node = self._editor.node(f"{before.name}", op_type, list(operands), **attributes)
        before.prepend(node)
        return node.outputs[0]
