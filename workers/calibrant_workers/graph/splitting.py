"""Cutting a model into parts that run one after another, so that what several runs share runs once."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from calibrant_workers.graph.editing import Editor, replace_node
from calibrant_workers.graph.tensors import is_op, only_consumer, with_inner

# What ONNX Runtime can hand to NumPy and take back.
_PASSED = {ir.DataType[name] for name in ("BOOL", "FLOAT", "FLOAT16", "INT32", "INT64")}


def split_off_front(model: ir.Model, varying: Collection[str]) -> ir.Model:
    """Return what those inputs do not affect. The model keeps the rest, and takes its outputs as inputs."""
    front, graph = model.clone(), model.graph
    affected = _depending_on(graph, {value for value in graph.inputs if value.name in varying})
    keep_outputs(front, _start_from(model, _depending_on(graph, set(graph.inputs)) - affected))
    return front


def cut_into_parts(model: ir.Model, groups: Sequence[list[str]]) -> Iterator[tuple[ir.Model, list[str]]]:
    """For each group of tensors, a model that computes them, and the tensors that the next model takes."""
    rest = model.clone()
    for number, names in enumerate(groups):
        part, graph = rest.clone(), rest.graph
        values = ir.convenience.create_value_mapping(graph)
        known = _needed_for(graph, {values[name] for name in names}) & _depending_on(graph, set(graph.inputs))
        keep_outputs(rest, sorted({name for later in groups[number + 1 :] for name in later}))
        _start_from(rest, known - set(graph.inputs))
        for unread in [each for each in graph.inputs if not each.uses() and not each.is_graph_output()]:
            graph.inputs.remove(unread)
        yield part, [str(value.name) for value in graph.inputs]


def skip_unchosen(model: ir.Model, switches: Collection[str]) -> None:
    """Turn each Where on one of these inputs into an If, which computes only the side that is chosen."""
    graph, editor = model.graph, Editor(model)
    for node in [each for each in graph if is_op(each, "Where")]:
        switch, *sides = filter(None, node.inputs)
        if switch.name not in switches:
            continue
        branches: dict[str, Any] = {}
        for name, side in zip(("then_branch", "else_branch"), sides, strict=True):
            own = _only_for(graph, side) or [editor.node(name, "Identity", [side])]
            graph.remove([each for each in own if each.graph])
            branches[name] = ir.Graph([], own[-1].outputs, nodes=own, name=name)
            branches[name].outputs[0].type = side.type
        replace_node(node, editor.before(node, "If", switch, **branches))


def _only_for(graph: ir.Graph, value: ir.Value) -> list[ir.Node]:
    """The nodes, in their order, that serve only to give this value to its one reader."""
    if not only_consumer(value) or not (last := value.producer()) or len(last.outputs) > 1:
        return []
    own = {last}
    for node in reversed(graph):
        is_output = any(each.is_graph_output() for each in node.outputs)
        if node.successors() and own.issuperset(node.successors()) and not is_output:
            own.add(node)
    return [node for node in graph if node in own]


def keep_outputs(model: ir.Model, names: list[str]) -> None:
    """Make these tensors its outputs, and remove what they do not need."""
    values = ir.convenience.create_value_mapping(model.graph)
    model.graph.outputs.clear()
    model.graph.outputs.extend(values[name] for name in names)
    _prune(model)


def _start_from(model: ir.Model, known: set[ir.Value]) -> list[str]:
    """Take the last of these as further inputs, and name them. Constants stay, so that they still fold."""
    graph, editor, names = model.graph, Editor(model), []
    needed = set(graph.outputs)
    for node in reversed(graph):
        wanted = [value for value in node.outputs if value in needed]
        if not all(value in known and _can_pass(value) for value in wanted):
            needed.update(_reads(node))
            continue
        for value in wanted:
            names.append(name := str(value.name))
            graph.inputs.append(given := ir.Value(name=name, type=value.type))
            value.replace_all_uses_with(given, replace_graph_outputs=True)
            value.name = editor.unique(name)
    _prune(model)
    return names


def _prune(model: ir.Model) -> None:
    """The pass alone would keep whatever the branches of a removed node read."""
    needed = _needed_for(model.graph, set(model.graph.outputs))
    for node in with_inner(*(each for each in model.graph if needed.isdisjoint(each.outputs))):
        node.resize_inputs(0)
    RemoveUnusedNodesPass()(model)


def _needed_for(graph: ir.Graph, values: set[ir.Value]) -> set[ir.Value]:
    for node in reversed(graph):
        if not values.isdisjoint(node.outputs):
            values.update(node.outputs, _reads(node))
    return values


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
