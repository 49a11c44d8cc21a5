"""Rewrite away a sequence of fixed length, as torch.chunk, unbind and stack leave. TensorRT has none."""

from typing import Any

import numpy as np
import onnx_ir as ir

from calibrant_workers.graph.editing import Editor, replace_node
from calibrant_workers.graph.tensors import is_op

_MOST_ENTRIES = 1024


def unroll_sequences(model: ir.Model) -> None:
    """Needs inferred shapes and folded constants. Leaves unused nodes behind."""
    unroller = _Unroller(Editor(model))
    for node in list(model.graph.all_nodes()):
        if not node.domain and "Sequence" in node.op_type:
            unroller.visit(node)


class _Unroller:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._entries: dict[ir.Value | None, list[Any]] = {}

    def visit(self, node: ir.Node) -> None:
        self._node = node
        if (entries := self._written(node)) is not None:
            self._entries[node.outputs[0]] = entries
        elif result := self._read(node):
            replace_node(node, self._add("Identity", result))

    def _written(self, node: ir.Node) -> list[Any] | None:
        if is_op(node, "SequenceEmpty", "SequenceConstruct"):
            return list(node.inputs)
        if is_op(node, "SplitToSequence"):
            return self._split(node)
        if not is_op(node, "SequenceInsert", "SequenceErase") or node.inputs[0] not in self._entries:
            return None
        entries, inserts = list(self._entries[node.inputs[0]]), node.op_type == "SequenceInsert"
        given = next(iter(node.inputs[1 + inserts :]), None)
        position = _number(given) if given else len(entries) if inserts else -1
        if position is None or not -len(entries) <= position < len(entries) + inserts:
            return None
        if inserts:
            entries.insert(position, node.inputs[1])
        else:
            del entries[position]
        return entries

    def _read(self, node: ir.Node) -> Any:
        position = _number(node.inputs[1]) if is_op(node, "SequenceAt") else None
        if (entries := self._entries.get(next(iter(node.inputs), None))) is None:
            return self._slice(node.inputs[0], position) if position is not None and position >= 0 else None
        if is_op(node, "SequenceLength"):
            return self._editor.constant(f"{node.name}_length", np.int64(len(entries)))
        if is_op(node, "ConcatFromSequence") and entries:
            axis = node.attributes.get_int("axis", 0)
            if node.attributes.get_int("new_axis", 0):
                entries = [self._add("Unsqueeze", each, _vector(axis)) for each in entries]
            return self._add("Concat", *entries, axis=axis)
        return (
            entries[position] if position is not None and -len(entries) <= position < len(entries) else None
        )

    def _split(self, node: ir.Node) -> list[Any] | None:
        source, sizes, axis = _operands(node)
        if sizes is not None and sizes.shape is not None and len(sizes.shape) == 1:
            count, lengths = sizes.shape[0], self._add("Cast", sizes, to=ir.DataType.INT64.value)
        else:
            total, step = source.shape[axis] if source.shape else None, _number(sizes) if sizes else 1
            if not (isinstance(total, int) and step and 0 < total <= step * _MOST_ENTRIES):
                return None
            lengths = np.diff([*range(0, total, step), total]).astype(np.int64)
            count = len(lengths)
        if not (isinstance(count, int) and 0 < count <= _MOST_ENTRIES):
            return None
        split = self._add("Split", source, lengths, axis=axis).producer()
        assert split is not None
        split.resize_outputs(count)
        for output in split.outputs[1:]:
            output.name = self._editor.unique(f"{split.name}_output")
        return [self._squeezed(node, each) for each in split.outputs]

    def _slice(self, sequence: ir.Value | None, position: int) -> Any:
        """An entry of an even split, however many there are."""
        node = sequence.producer() if sequence else None
        if node is None or not is_op(node, "SplitToSequence"):
            return None
        source, size, axis = _operands(node)
        if size is not None and size.shape != []:
            return None
        step = self._add("Cast", size, to=ir.DataType.INT64.value) if size else np.int64(1)
        ends = (self._add("Mul", step, _vector(each)) for each in (position, position + 1))
        return self._squeezed(node, self._add("Slice", source, *ends, _vector(axis)))

    def _squeezed(self, split: ir.Node, entry: ir.Value) -> Any:
        _, sizes, axis = _operands(split)
        keeps = split.attributes.get_int("keepdims", 1)
        return entry if keeps or sizes else self._add("Squeeze", entry, _vector(axis))

    def _add(self, op: str, *operands: Any, **attributes: Any) -> Any:
        return self._editor.before(self._node, op, *operands, **attributes)


def _operands(split: ir.Node) -> tuple[ir.Value, ir.Value | None, int]:
    source, sizes, *_ = *split.inputs, None
    assert source is not None
    return source, sizes, split.attributes.get_int("axis", 0)


def _number(value: ir.Value | None) -> int | None:
    tensor = value.const_value if value else None
    return int(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None


def _vector(number: int) -> Any:
    return np.array([number], np.int64)
