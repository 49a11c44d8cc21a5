"""Adding nodes and constants to a model under names that nothing in it has."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from calibrant_workers.graph.tensors import all_values


class Editor:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._taken = {value.name for value in all_values(model)}
        self._taken |= {node.name for node in model.graph.all_nodes()}

    def unique(self, wanted: str) -> str:
        name, number = wanted, 1
        while name in self._taken:
            number += 1
            name = f"{wanted}_{number}"
        self._taken.add(name)
        return name

    def constant(self, name: str, content: Any) -> ir.Value:
        """Add an initializer to the main graph, where every subgraph sees it too."""
        tensor = content if isinstance(content, ir.LazyTensor) else ir.Tensor(np.asarray(content))
        value = constant_value(self.unique(name), tensor)
        self._model.graph.register_initializer(value)
        return value

    def node(self, name: str, op_type: str, operands: Sequence[Any], **attributes: Any) -> ir.Node:
        """Make a node with one output, for the caller to insert. NumPy operands become constants."""
        name = self.unique(f"{name}/{op_type}")
        inputs = [
            self.constant(f"{name}_constant", operand)
            if isinstance(operand, np.ndarray | np.generic)
            else operand
            for operand in operands
        ]
        node = ir.node(op_type, inputs, attributes, name=name)
        node.outputs[0].name = self.unique(f"{name}_output")
        return node

    def before(self, node: ir.Node, op_type: str, *operands: Any, **attributes: Any) -> ir.Value:
        """Add such a node ahead of another, after which it is named, and return its output."""
        assert node.graph is not None
        node.graph.insert_before(node, added := self.node(node.name or "", op_type, operands, **attributes))
        return added.outputs[0]


def constant_value(name: str | None, tensor: ir.TensorProtocol) -> ir.Value:
    return ir.Value(
        name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.numpy()), const_value=tensor
    )


def replace_node(node: ir.Node, result: ir.Value) -> None:
    """Remove a node, and let `result` stand for its output under that output's name."""
    assert node.graph is not None
    output = node.outputs[0]
    output.replace_all_uses_with(result, replace_graph_outputs=True)
    node.graph.remove(node, safe=True)
    result.name, result.type, result.shape = output.name, output.type, output.shape
