"""Take the lengths off an LSTM, GRU or RNN, which TensorRT's parser then also reads in FP16.

Each direction runs forwards over the whole padded batch, and what lies past a sample's end is cleared.
An LSTM gets one more input, set on padding, which shuts its input gate and opens its forget gate.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from calibrant_workers.graph.editing import Editor
from calibrant_workers.graph.tensors import is_op

_LENGTHS = 4
_SATURATING = 4096
_GATES = (-1, 0, 1, 0)  # Input, output, forget and cell.
_UNUSUAL = ("activation_alpha", "activation_beta", "clip", "input_forget", "layout")
_BY_DIRECTION = ("activations", "direction")


def remove_lengths(model: ir.Model) -> None:
    """Leaves the weights' rearranging to be folded. A node with unusual activations stays as it is."""
    editor = Editor(model)
    for node in list(model.graph):
        if (
            is_op(node, "LSTM", "GRU", "RNN")
            and any(node.inputs[_LENGTHS : _LENGTHS + 1])
            and _is_usual(node)
        ):
            _Recurrence(editor, node).replace()


def _is_usual(node: ir.Node) -> bool:
    gates = node.attributes.get_strings("activations", [])[::3] if is_op(node, "LSTM") else []
    is_plain = not any(node.attributes[name].value for name in _UNUSUAL if name in node.attributes)
    weights = node.inputs[1]
    return is_plain and {*gates} <= {"Sigmoid"} and weights is not None and weights.const_value is not None


class _Recurrence:
    def __init__(self, editor: Editor, node: ir.Node) -> None:
        self._editor, self._node = editor, node
        self._source, op = node.inputs[0], self._add
        self._lengths = op("Cast", node.inputs[_LENGTHS], to=ir.DataType.INT64.value)
        steps = op("Gather", op("Shape", self._source), np.int64(0))
        times = op("Reshape", op("Range", np.int64(0), steps, np.int64(1)), _vector(-1, 1, 1))
        ends = op("Reshape", self._lengths, _vector(1, -1, 1))
        # Each is [time, batch, 1].
        self._is_padding = op("GreaterOrEqual", times, ends)
        self._is_last = op("Equal", op("Add", times, np.int64(1)), ends)

    def replace(self) -> None:
        node = self._node
        direction = node.attributes.get_string("direction", "forward")
        backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
        results = zip(
            *(self._one_way(n, each, len(backwards)) for n, each in enumerate(backwards)), strict=True
        )
        for output, parts, axis in zip(node.outputs, results, (1, 0, 0), strict=False):
            joined = self._add("Concat", *parts, axis=axis)
            output.replace_all_uses_with(joined, replace_graph_outputs=True)
            joined.name, joined.type, joined.shape = output.name or joined.name, output.type, output.shape
        assert node.graph is not None
        node.graph.remove(node, safe=True)

    def _one_way(self, number: int, is_backward: bool, count: int) -> list[ir.Value]:
        node, op = self._node, self._add
        operands: list[Any] = [
            op("Gather", each, _vector(number)) if each and index not in (0, _LENGTHS) else None
            for index, each in enumerate(node.inputs)
        ]
        operands[0] = self._turned(self._source, is_backward)
        weights = node.inputs[1].const_value if node.inputs[1] else None
        assert weights is not None
        dtype = weights.dtype
        if is_op(node, "LSTM"):
            gates = np.repeat(_GATES, weights.shape.numpy()[1] // len(_GATES)).reshape(1, -1, 1)
            operands[0] = op("Concat", operands[0], op("Cast", self._is_padding, to=dtype.value), axis=2)
            operands[1] = op("Concat", operands[1], (gates * _SATURATING).astype(dtype.numpy()), axis=2)
        attributes = {key: each.value for key, each in node.attributes.items() if key not in _BY_DIRECTION}
        if names := node.attributes.get_strings("activations"):
            attributes["activations"] = names[number * len(names) // count :][: len(names) // count]
        forward = op(node.op_type, *operands, **attributes).producer()
        forward.name = forward.name if number else node.name
        forward.resize_outputs(max(len(node.outputs), 2))
        for output in forward.outputs[1:]:
            output.name = self._editor.unique(f"{forward.name}_state")
        states, zero = op("Squeeze", forward.outputs[0], _vector(1)), np.zeros((), dtype.numpy())
        every = self._turned(op("Where", self._is_padding, zero, states), is_backward)
        last = op("ReduceSum", op("Where", self._is_last, states, zero), _vector(0))
        cells = [
            op("Where", op("Gather", self._is_padding, _vector(0)), zero, each)
            for each in forward.outputs[2:]
        ]
        return [op("Unsqueeze", every, _vector(1)), last, *cells]

    def _turned(self, value: Any, is_backward: bool) -> Any:
        return self._add("ReverseSequence", value, self._lengths) if is_backward else value

    def _add(self, op: str, *operands: Any, **attributes: Any) -> Any:
        return self._editor.before(self._node, op, *operands, **attributes)


def _vector(*numbers: int) -> Any:
    return np.array(numbers, np.int64)
