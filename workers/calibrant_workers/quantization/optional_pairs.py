"""Q/DQ pairs that only make an engine faster, and so are kept where they cost little quality."""

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from calibrant_workers.arrays import Array
from calibrant_workers.quantization.grids import Grid
from calibrant_workers.quantization.placement import Edge, Placement, broadcasts
from calibrant_workers.quantization.rewriter import Rewriter, input_of, is_constant, name_of, peak

_POINTWISE = {
    *("Add", "BatchNormalization", "Clip", "Div", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish"),
    *("LeakyRelu", "Mish", "Mul", "PRelu", "Relu", "Sigmoid", "Softplus", "Tanh"),
}
_AVERAGES = ("AveragePool", "GlobalAveragePool", "ReduceMean")
_LONGEST_ACTIVATION = 6


class OptionalPairs:
    """They come or go together. Each one's range is the greatest magnitude that it was seen to read."""

    def __init__(self, edges: list[Edge]) -> None:
        self.edges = edges
        self._peaks: dict[str, float] = {}

    @property
    def watched(self) -> list[str]:
        return [edge.tensor for edge in self.edges]

    @property
    def is_usable(self) -> bool:
        return bool(self._peaks) and all(self._peaks.values())

    def watch(self, activations: Mapping[str, Array]) -> None:
        for name in self.watched:
            self._peaks[name] = max(self._peaks.get(name, 0), peak(activations[name]))

    def prepare(self, rewriter: Rewriter, grid: Grid) -> dict[str, float]:
        """Make any change that the pairs need, and return their ranges."""
        return self._peaks


def around_convolutions(model: ir.Model, placement: Placement) -> list[OptionalPairs]:
    """Classic TensorRT keeps a chain of convolutions in INT8 only if what lies between them has pairs too."""
    placed = {edge.node for edge in placement.edges}
    convolutions = {layer.name for layer in placement.layers if layer.op == "Conv"}
    groups: dict[str, list[Edge]] = {}
    for node in model.graph:
        if node.name in placed or node.domain or node.outputs[0].is_graph_output():
            continue
        for indices in _wanted(node, convolutions):
            edges = [Edge(name_of(node), index, name_of(node.inputs[index])) for index in indices]
            groups.setdefault(edges[0].tensor, []).extend(edges)
    return [OptionalPairs(edges) for edges in groups.values()]


def _wanted(node: ir.Node, convolutions: set[str]) -> Iterator[tuple[int, ...]]:
    if node.op_type in _AVERAGES and follows(input_of(node, 0), convolutions):
        yield (0,)
    if node.op_type not in ("Add", "Mul") or any(map(is_constant, node.inputs)):
        return
    for own, other in ((0, 1), (1, 0)):
        value, beside = input_of(node, own), input_of(node, other)
        gate = beside.producer()
        if not follows(value, convolutions):
            continue
        if node.op_type == "Add" and not broadcasts(value, beside) and len(value.uses()) == 1:
            yield own, other  # A residual sum that comes after the activation.
            return
        if (
            gate
            and gate.op_type in ("Sigmoid", "HardSigmoid")
            and node.op_type == "Mul"
            and _is_pooled(beside)
        ):
            yield own, other  # Squeeze-and-excite.
            return


def _is_pooled(value: ir.Value) -> bool:
    return value.shape is not None and len(value.shape) > 2 and all(size == 1 for size in value.shape[2:])


def follows(value: ir.Value | None, convolutions: set[str], steps: int = _LONGEST_ACTIVATION) -> bool:
    """Whether it is one of these convolutions' results, perhaps after an activation."""
    node = value.producer() if value else None
    if node is None or node.name in convolutions:
        return node is not None
    return (
        bool(steps)
        and node.op_type in _POINTWISE
        and any(follows(v, convolutions, steps - 1) for v in node.inputs)
    )
