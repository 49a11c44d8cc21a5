"""Where a tensor's channels can be rescaled without changing what the model computes.

Dividing channel c by s[c] > 0 commutes with ReLU, pooling and sums. A region is a set of tensors joined by
such nodes. If each way in ends at a constant that can be divided, and each way out at a weight that can be
multiplied, the rescaling folds away. Otherwise it takes one Mul, in front of the Q.
"""

from dataclasses import dataclass, field

import onnx_ir as ir

from calibrant_workers.graph.tensors import is_op
from calibrant_workers.quantization.algorithms.shifting import can_shift, can_shift_with_a_pad
from calibrant_workers.quantization.layers import Layer, find_layer
from calibrant_workers.quantization.placement import Placement
from calibrant_workers.quantization.rewriter import constant_of, input_of, is_constant, name_of, nodes_by_name

_ELEMENTWISE = {"Identity", "LeakyRelu", "PRelu", "Relu"}
_POOLS = {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"}
_SWAP_HEADS = [0, 2, 1, 3]


@dataclass(frozen=True)
class Divided:
    """A node's constant input, to be divided by the factors along `axis`; a negative one broadcasts."""

    node: str
    index: int
    axis: int


@dataclass
class Region:
    channels: int
    tensors: list[str]  # The quantized ones.
    readers: list[Layer] = field(default_factory=list)
    constants: list[Divided] = field(default_factory=list)  # None of them, where it takes a Mul.
    between: list[str] = field(default_factory=list)  # The other tensors that are rescaled.
    shiftable: list[str] = field(default_factory=list)  # Results of a ReLU that can use all the levels.
    pooled: list[str] = field(default_factory=list)  # Such results after a MaxPool.
    paddable: list[Layer] = field(default_factory=list)  # Their input could too, with a Pad.
    is_fused: bool = False  # The layer before writes it in 8 bits, which a further node would prevent.
    parts_a_pair: bool = False  # A sum, a pool or a Concat would no longer share the layers' pair.

    @property
    def changed(self) -> list[str]:
        return [*self.tensors, *self.between]

    @property
    def name(self) -> str:
        return self.tensors[0]

    @property
    def folds(self) -> bool:
        return bool(self.constants)


class _NotExactError(Exception):
    pass


def find_regions(model: ir.Model, placement: Placement) -> list[Region]:
    nodes = nodes_by_name(model)
    regions: list[Region] = []
    covered: set[str] = set()
    for layer in placement.layers:
        if layer.input in covered:
            continue
        if region := _folding(layer, nodes, placement) or _behind_a_mul(layer, nodes, placement):
            regions.append(region)
        covered.update(region.tensors if region else [layer.input])
    return regions


def _folding(layer: Layer, nodes: dict[str, ir.Node], placement: Placement) -> Region | None:
    try:
        start = input_of(nodes[layer.name], layer.input_index)
        region = _Walk(layer.input_channels, placement.tensors).close(start, layer.channel_axis)
    except _NotExactError:
        return None
    # Tensors that share a scale would have to be rescaled together.
    touched = [group for group in placement.shared_scales if set(group) & set(region.tensors)]
    return region if all(set(group) <= set(region.tensors) for group in touched) else None


def _behind_a_mul(layer: Layer, nodes: dict[str, ir.Node], placement: Placement) -> Region | None:
    readers = [other for other in placement.layers if other.input == layer.input]
    if any(
        other.channel_axis != layer.channel_axis or shares_weight(other, nodes[other.name])
        for other in readers
    ):
        return None
    others_read = sum(edge.tensor == layer.input for edge in placement.edges) > len(readers)
    is_shared = any(layer.input in group for group in placement.shared_scales)
    return Region(layer.input_channels, [layer.input], readers, parts_a_pair=others_read or is_shared)


def shares_weight(layer: Layer, node: ir.Node) -> bool:
    """Such a weight is left as it is, since changing it for one reader would store it twice."""
    return len(input_of(node, layer.weight_index).uses()) > 1


class _Walk:
    def __init__(self, channels: int, quantized: list[str]) -> None:
        self._region = Region(channels, [])
        self._quantized = quantized
        self._axes: dict[ir.Value, int] = {}
        self._pending: list[ir.Value] = []

    def close(self, start: ir.Value, axis: int) -> Region:
        self._join(start, axis)
        while self._pending:
            value = self._pending.pop()
            self._upstream(value, self._axes[value])
            for node, index in value.uses():
                self._downstream(node, index, value)
        values = {name_of(value): value for value in self._axes}
        self._region.tensors = [tensor for tensor in self._quantized if tensor in values]
        self._region.between = sorted(values.keys() - self._region.tensors)
        for name in (each for each in self._region.tensors if can_shift(values[each], self._quantized)):
            is_pooled = is_op(values[name].producer(), "MaxPool")
            (self._region.pooled if is_pooled else self._region.shiftable).append(name)
        self._region.paddable = [
            each for each in self._region.readers if can_shift_with_a_pad(values[each.input], self._quantized)
        ]
        self._region.is_fused = not is_op(start.producer(), "Add", "Mul")
        return self._region

    def _join(self, value: ir.Value, axis: int) -> None:
        if value.producer() is None or value.is_graph_output():
            raise _NotExactError
        if value not in self._axes:
            self._axes[value] = axis
            self._pending.append(value)
        self._expect(value, axis, self._region.channels)

    def _expect(self, value: ir.Value, axis: int, channels: int) -> None:
        known = self._axes[value]
        same_axis = axis == known or (value.shape is not None and (axis - known) % len(value.shape) == 0)
        if not same_axis or channels != self._region.channels:
            raise _NotExactError

    def _divide(self, node: ir.Node, index: int, axis: int) -> None:
        if index < len(node.inputs) and node.inputs[index] is not None:
            if not is_constant(node.inputs[index]):
                raise _NotExactError
            self._region.constants.append(Divided(name_of(node), index, axis))

    def _upstream(self, value: ir.Value, axis: int) -> None:
        node = value.producer()
        assert node is not None
        constants = [index for index, operand in enumerate(node.inputs) if is_constant(operand)]
        layer = find_layer(node)
        if node.domain or value is not node.outputs[0] or (layer and shares_weight(layer, node)):
            raise _NotExactError
        if layer and layer.weight_index == 1 and layer.op != "ConvTranspose":
            self._expect(value, 1 if layer.op == "Conv" else -1, layer.output_channels)
            self._divide(node, 1, layer.output_axis)
            self._divide(node, 2, -1)
        elif node.op_type in ("BatchNormalization", "LayerNormalization"):
            normalised = 1 if node.op_type == "BatchNormalization" else node.attributes.get_int("axis", -1)
            self._divide(node, 1, -1)
            self._divide(node, 2, -1)
            self._expect(value, normalised, constant_of(node.inputs[1]).size)
        elif node.op_type == "Mul" and len(constants) == 1:
            self._divide(node, constants[0], _from_the_end(value, axis))
        elif node.op_type in ("Add", "Sub"):
            for index in (0, 1):
                if index in constants:
                    self._divide(node, index, _from_the_end(value, axis))
                else:
                    self._join(input_of(node, index), _matching_axis(input_of(node, index), value, axis))
        elif _passes_channels(node, axis):
            self._join(input_of(node, 0), axis)
        elif _flattens_pooled(node) and axis in (1, -1):
            self._join(input_of(node, 0), 1)
        elif values := _attention_values(node):
            self._expect(value, -1, self._region.channels)
            self._join(values, -1)
        else:
            raise _NotExactError

    def _downstream(self, node: ir.Node, index: int, value: ir.Value) -> None:
        axis = self._axes[value]
        if node.graph is not value.graph or node.domain:
            raise _NotExactError
        if (layer := find_layer(node)) and index == layer.input_index and not shares_weight(layer, node):
            self._expect(value, layer.channel_axis, layer.input_channels)
            self._region.readers.append(layer)
        elif node.op_type in ("Add", "Sub"):
            self._join(node.outputs[0], _matching_axis(node.outputs[0], value, axis))
        elif index == 0 and (_passes_channels(node, axis) or (_flattens_pooled(node) and axis == 1)):
            self._join(node.outputs[0], axis)
        elif node.op_type != "Shape" and not any(
            (merge := joined.producer()) and _attention_values(merge) is value and _split_of(merge) is node
            for joined in self._axes
        ):
            raise _NotExactError


def _from_the_end(value: ir.Value, axis: int) -> int:
    if axis < 0:
        return axis
    if value.shape is None:
        raise _NotExactError
    return axis - len(value.shape)


def _matching_axis(value: ir.Value, other: ir.Value, axis: int) -> int:
    """The axis of `value` that broadcasting lines up with `axis` of `other`."""
    if axis >= 0 and (value.shape is None or other.shape is None or len(value.shape) != len(other.shape)):
        raise _NotExactError
    return axis


def _passes_channels(node: ir.Node, axis: int) -> bool:
    return node.op_type in _ELEMENTWISE or (node.op_type in _POOLS and axis == 1)


def _flattens_pooled(node: ir.Node) -> bool:
    """Whether it turns [N, C, 1, 1] into [N, C]."""
    if node.op_type != "Flatten" or node.attributes.get_int("axis", 1) != 1:
        return False
    shape = input_of(node, 0).shape
    return shape is not None and all(size == 1 for size in shape[2:])


def _split_of(merge: ir.Node) -> ir.Node | None:
    """Follow Reshape <- Transpose <- MatMul <- Transpose <- Reshape: attention mixes rows, never channels."""
    node = merge
    for op, index in (("Transpose", 0), ("MatMul", 0), ("Transpose", 1), ("Reshape", 0)):
        value = node.inputs[index] if index < len(node.inputs) else None
        producer = value.producer() if value else None
        if value is None or producer is None or producer.op_type != op or value.is_graph_output():
            return None
        if any(reader is not node and reader.op_type != "Shape" for reader in value.consumers()):
            return None
        if op == "Transpose" and list(producer.attributes.get_ints("perm", [])) != _SWAP_HEADS:
            return None
        node = producer
    return node if merge.op_type == "Reshape" else None


def _attention_values(merge: ir.Node) -> ir.Value | None:
    split = _split_of(merge)
    return split.inputs[0] if split else None
