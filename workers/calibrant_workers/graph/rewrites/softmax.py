"""Remove the Flatten and Reshape that opset conversion puts around a Softmax over the last axis.

They change nothing, and they keep TensorRT from recognising attention.
"""

import onnx_ir as ir

from calibrant_workers.graph.editing import replace_node
from calibrant_workers.graph.tensors import is_op, only_consumer


def unwrap_softmax(model: ir.Model) -> None:
    """Needs inferred shapes. Leaves unused nodes behind."""
    for node in list(model.graph.all_nodes()):
        if not is_op(node, "Softmax", "LogSoftmax", "Hardmax") or node.attributes.get_int("axis", -1) not in (
            -1,
            1,
        ):
            continue
        flatten, reshape = _producer(node, 0), only_consumer(node.outputs[0])
        if (
            flatten is None
            or reshape is None
            or not is_op(flatten, "Flatten")
            or not is_op(reshape, "Reshape")
        ):
            continue
        source, shape = flatten.inputs[0], _producer(reshape, 1)
        if source is None or source.shape is None or shape is None or not is_op(shape, "Shape"):
            continue
        is_last = flatten.attributes.get_int("axis", 1) in (-1, len(source.shape) - 1)
        is_whole = "end" not in shape.attributes and not shape.attributes.get_int("start", 0)
        if is_last and is_whole and shape.inputs[0] is source:
            node.replace_input_with(0, source)
            node.attributes["axis"] = ir.AttrInt64("axis", -1)
            replace_node(reshape, node.outputs[0])


def _producer(node: ir.Node, index: int) -> ir.Node | None:
    value = node.inputs[index]
    return None if value is None else value.producer()
