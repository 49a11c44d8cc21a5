"""Finding attention: two products of activations, with a scale, masks and a Softmax between them."""

from dataclasses import dataclass

import onnx_ir as ir

from calibrant_workers.arrays import Array
from calibrant_workers.graph.tensors import is_op
from calibrant_workers.quantization.algorithms.smoothing import is_smoothing
from calibrant_workers.quantization.layers import Layer
from calibrant_workers.quantization.placement import Edge
from calibrant_workers.quantization.rewriter import constant_of, input_of, is_constant, name_of

_SWAP_HEADS, _KEYS_LAST = [0, 2, 1, 3], [0, 2, 3, 1]
_MASKED = -1000


@dataclass(frozen=True)
class HeadSplit:
    """The Reshape that parts an operand's channels into heads, and what it is multiplied by afterwards."""

    node: str
    factor: float


@dataclass(frozen=True)
class Block:
    edges: list[Edge]  # The queries, keys, probabilities and values.
    splits: list[HeadSplit | None]  # Of the same, where only a constant factor and transposes follow.
    reader: Layer  # Of the result.
    smoothing: list[
        tuple[str, str, Array]
    ]  # Each node, operator and constant between the result and that layer.
    merged: str  # The result with its heads joined again, before any smoothing.


def find_blocks(model: ir.Model, quantized: list[Layer]) -> list[Block]:
    """Only those whose result goes straight into a quantized layer."""
    layers, blocks = {layer.name: layer for layer in quantized}, []
    for softmax in model.graph:
        first = _scores(softmax) if is_op(softmax, "Softmax") else None
        chances = softmax.outputs[0]
        while (second := _reader(chances) if first else None) and is_op(second, "Cast", "Identity"):
            chances = second.outputs[0]
        if not (first and second and _of_activations(second)) or second.inputs[0] is not chances:
            continue
        path = _path_to_layer(second.outputs[0])
        reader = _reader((path[-1] if path else second).outputs[0])
        operands = [(node, index) for node in (first, second) for index in (0, 1)]
        if reader is None or reader.name not in layers or not all(input_of(*each).dtype for each in operands):
            continue
        layer, orders = layers[name_of(reader)], (_SWAP_HEADS, _KEYS_LAST, [-1], _SWAP_HEADS)
        merging = [second, *(node for node in path if not is_smoothing(node))][-1]
        blocks.append(
            Block(
                [Edge(name_of(node), index, name_of(node.inputs[index])) for node, index in operands],
                [_split(input_of(*each), order, layer) for each, order in zip(operands, orders, strict=True)],
                layer,
                [
                    (name_of(node), node.op_type, constant_of(node.inputs[1]))
                    for node in path
                    if is_smoothing(node)
                ],
                name_of(merging.outputs[0]),
            )
        )
    return blocks


def _scores(softmax: ir.Node) -> ir.Node | None:
    shape, axis = input_of(softmax, 0).shape, softmax.attributes.get_int("axis", -1)
    return (
        _behind(softmax.inputs[0]) if axis == -1 or (shape is not None and axis == len(shape) - 1) else None
    )


def _behind(value: ir.Value | None) -> ir.Node | None:
    """The product, behind only a scale and masks."""
    node = value.producer() if value else None
    if value is None or node is None or _reader(value) is None:
        return None
    if _of_activations(node):
        return node
    if not (_factor(node) or is_op(node, "Add", "Cast", "Where")):
        return None
    fills = [constant_of(each) for each in node.inputs[1:] if node.op_type == "Where" and is_constant(each)]
    if any(each.max() > _MASKED for each in fills):  # Softmax would then notice an offset of the keys.
        return None
    found = [each for operand in node.inputs if (each := _behind(operand))]
    return found[0] if len(found) == 1 else None


def _split(value: ir.Value, wanted: list[int], reader: Layer) -> HeadSplit | None:
    order, factor = [0, 1, 2, 3], 1.0
    while (node := value.producer()) and _reader(value):
        if is_op(node, "Reshape"):
            shape = input_of(node, 0).shape
            fits = order == wanted and shape is not None and shape[-1] == reader.input_channels
            return HeadSplit(name_of(node), factor) if fits else None
        if is_op(node, "Transpose") and len(turn := node.attributes.get_ints("perm", [])) == 4:
            order = [turn[axis] for axis in order]
        elif not (own := _factor(node)):
            return None
        else:
            factor *= own
        value = input_of(node, is_constant(node.inputs[0]))
    return None


def _factor(node: ir.Node) -> float:
    """The one number that it multiplies by, or 0."""
    numbers = [constant_of(each) for each in node.inputs[node.op_type == "Div" :] if is_constant(each)]
    if not is_op(node, "Mul", "Div") or len(numbers) != 1 or numbers[0].size != 1 or not numbers[0].any():
        return 0
    return float(numbers[0].item() ** (1 if node.op_type == "Mul" else -1))


def _of_activations(node: ir.Node) -> bool:
    return is_op(node, "MatMul") and not any(map(is_constant, node.inputs))


def _reader(value: ir.Value) -> ir.Node | None:
    """The only node that reads its values."""
    readers = [node for node in value.consumers() if node.op_type != "Shape"]
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def _path_to_layer(value: ir.Value) -> list[ir.Node]:
    node = _reader(value)
    if node is None or not (is_op(node, "Reshape", "Transpose") or is_smoothing(node)):
        return []
    return [node, *_path_to_layer(node.outputs[0])]
