"""Questions about the tensors of a graph."""

from collections.abc import Iterable, Iterator

import onnx
import onnx_ir as ir
from onnx_ir.traversal import RecursiveGraphIterator

RANDOM_OPS = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
FLOAT_TYPES = frozenset({ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE})
_READ_ONLY_SHAPES = ("Shape", "Size", "NonZero", "NonMaxSuppression")


def float_activations(model: ir.Model) -> list[str]:
    """Name the float inputs and node outputs of the main graph, in order; subgraphs cannot be observed."""
    graph = model.graph
    values = [*graph.inputs, *(output for node in graph for output in node.outputs)]
    return [
        value.name
        for value in values
        if value.name
        and not value.is_initializer()
        and isinstance(value.type, ir.TensorType)
        and value.dtype in FLOAT_TYPES
    ]


def random_nodes(model: ir.Model) -> list[str]:
    """Name the nodes that give another result on every run."""
    return [node.name or node.op_type for node in model.graph.all_nodes() if is_random(node)]


def is_random(node: ir.Node) -> bool:
    if node.op_type == "Dropout" and len(node.inputs) > 2 and (training := node.inputs[2]) is not None:
        return training.const_value is None or bool(training.const_value.numpy())
    return node.op_type in RANDOM_OPS


def all_values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from graph.inputs
        yield from graph.initializers.values()
        for node in graph:
            yield from node.outputs


def with_inner(*nodes: ir.Node) -> Iterator[ir.Node]:
    """Each node, and then those of its subgraphs."""
    return RecursiveGraphIterator(ir.GraphView([], [], nodes=nodes))


def sources_of(values: Iterable[ir.Value | None]) -> set[ir.Value]:
    """Return these tensors and every one whose values, as against its shape, go into them."""
    pending = list(values)
    found: set[ir.Value] = set()
    while pending:
        value = pending.pop()
        if value is not None and value not in found:
            found.add(value)
            if (node := value.producer()) is not None and not is_op(node, *_READ_ONLY_SHAPES):
                pending.extend(node.inputs)
    return found


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain == "" and node.op_type in op_types


def is_foreign(node: ir.Node) -> bool:
    """Whether the operator is a plugin's or a runtime's own, which ONNX does not define."""
    return not onnx.defs.has(node.op_type, node.domain)


def only_consumer(value: ir.Value) -> ir.Node | None:
    """Return the one node that reads a value, if nothing else does and both are in one graph."""
    uses = value.uses()
    if len(uses) != 1 or value.is_graph_output():
        return None
    node = next(iter(uses)).node
    return node if node.graph is value.graph else None
