"""The two sides of an `If`, and putting one of them in its place."""

from collections import Counter

import onnx_ir as ir

from calibrant_workers.graph.editing import Editor
from calibrant_workers.graph.tensors import all_values, is_op

SIDES = {True: "then_branch", False: "else_branch"}


def branch_of(node: ir.Node, side: bool) -> ir.Graph:
    return node.attributes[SIDES[side]].as_graph()


def conditionals(model: ir.Model) -> list[ir.Node]:
    """At every depth, the outer before the inner."""
    return [node for node in model.graph.all_nodes() if is_op(node, "If")]


def name_values_apart(model: ir.Model) -> None:
    """Two branches may use one name, which would clash outside them. The main graph keeps its own."""
    editor, seen = Editor(model), Counter[str]()
    for value in list(all_values(model)):
        if name := value.name:
            seen[name] += 1
            if seen[name] > 1 and value.graph is not model.graph:
                value.name = editor.unique(name)


def open_branch(model: ir.Model, editor: Editor, branch: ir.Graph) -> None:
    """Let its nodes be moved: its weights go to the main graph, and only Identity nodes give its results."""
    for index, result in enumerate(list(branch.outputs)):
        branch.append(copy := editor.node(result.name or "", "Identity", [result]))
        copy.outputs[0].type = result.type
        branch.outputs[index] = copy.outputs[0]
    for name in list(branch.initializers):
        model.graph.register_initializer(branch.initializers.pop(name))


def inline_branch(model: ir.Model, editor: Editor, node: ir.Node, side: bool) -> None:
    """Replace an `If` by one of its branches, whose results take the names of its outputs."""
    graph, branch = node.graph, branch_of(node, side)
    assert graph is not None
    open_branch(model, editor, branch)
    copies, nodes = list(branch.outputs), list(branch)
    unclaimed = {value for each in nodes for value in each.outputs}
    branch.outputs.clear()
    branch.remove(nodes)
    graph.insert_before(node, nodes)
    for inner in branch_of(node, not side).all_nodes():  # Or it would still count as a reader.
        for index in range(len(inner.inputs)):
            inner.replace_input_with(index, None)
    for output, result in zip(node.outputs, copies, strict=True):
        copy = result.producer()
        assert copy is not None
        source = copy.inputs[0]
        if source is not None and source in unclaimed:
            unclaimed.remove(source)
            graph.remove(copy, safe=True)
            result = source
        result.name, result.type, result.shape = output.name, output.type or result.type, output.shape
        output.replace_all_uses_with(result, replace_graph_outputs=True)
    graph.remove(node, safe=True)
