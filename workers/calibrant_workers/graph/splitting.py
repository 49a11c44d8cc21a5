"""Parting a model into what some of its inputs affect, and the front that need run only once for them all."""

from collections.abc import Collection, Iterator

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from calibrant_workers.graph.editing import Editor
from calibrant_workers.graph.tensors import with_inner

# What ONNX Runtime can hand to NumPy and take back.
_PASSED = {ir.DataType[name] for name in ("BOOL", "FLOAT", "FLOAT16", "INT32", "INT64")}


def split_off_front(model: ir.Model, varying: Collection[str]) -> ir.Model:
    """Return the front. The model keeps the rest, and takes the front's outputs as further inputs."""
    front, graph, editor = model.clone(), model.graph, Editor(model)
    handed = list(_handed_over(graph, varying))
    twins = ir.convenience.create_value_mapping(front.graph)
    front.graph.outputs.clear()
    for value in handed:
        assert value.name is not None
        front.graph.outputs.append(twins[value.name])
        graph.inputs.append(given := ir.Value(name=value.name, type=value.type))
        value.replace_all_uses_with(given, replace_graph_outputs=True)
        value.name = editor.unique(value.name)
    for part in (front, model):
        RemoveUnusedNodesPass()(part)
    return front


def _handed_over(graph: ir.Graph, varying: Collection[str]) -> Iterator[ir.Value]:
    """Constants stay where they are read, so that ONNX Runtime still folds them."""
    affected = _depending_on(graph, {value for value in graph.inputs if value.name in varying})
    computed = _depending_on(graph, set(graph.inputs))
    needed = set(graph.outputs)
    for node in reversed(graph):
        wanted = [value for value in node.outputs if value in needed]
        if all(value in computed and value not in affected and _can_pass(value) for value in wanted):
            yield from wanted
        else:
            needed.update(_reads(node))


def _can_pass(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.dtype in _PASSED


def _depending_on(graph: ir.Graph, values: set[ir.Value]) -> set[ir.Value]:
    for node in graph:
        if not values.isdisjoint(_reads(node)):
            values.update(node.outputs)
    return values


def _reads(node: ir.Node) -> Iterator[ir.Value]:
    """With what its subgraphs read."""
    for each in with_inner(node):
        yield from filter(None, each.inputs)
