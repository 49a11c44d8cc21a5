"""SmoothQuant (Xiao et al. 2023): move the spread between an activation's channels into the weights.

Activations have one scale a tensor, so one loud channel costs every other its resolution. Weights have a
scale for each output channel, and can take some of that spread. Unless it is padded, a channel can also be
centred, with the bias making up for it, so that a one-sided activation uses both halves of the 8 bits.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from calibrant_workers.arrays import Array, library_of
from calibrant_workers.quantization.algorithms.regions import Region
from calibrant_workers.quantization.algorithms.shifting import shift
from calibrant_workers.quantization.bias import add_bias, add_to_constant, response
from calibrant_workers.quantization.layers import Layer
from calibrant_workers.quantization.rewriter import Rewriter, constant_of, input_of, name_of
from calibrant_workers.thread_pool import side_by_side


@dataclass(frozen=True)
class Rescaling:
    """Each channel x becomes (x - centre) / divisor."""

    divisors: Array
    centres: Array | None = None
    shifts: Mapping[str, float] = field(default_factory=dict)  # By tensor, after dividing. Not with centres.

    def shifting(self, tensors: Collection[str]) -> "Rescaling":
        """Without the shifts of any others."""
        return replace(self, shifts={name: each for name, each in self.shifts.items() if name in tensors})

    def of(self, tensor: str) -> "Rescaling":
        """With that tensor's shift as its centres."""
        amount = self.shifts.get(tensor)
        return Rescaling(self.divisors, amount * self.divisors) if amount else self

    def __call__(self, rows: Array) -> Array:
        near = library_of(rows).asarray
        result: Array = (rows if self.centres is None else rows - near(self.centres)) / near(self.divisors)
        return result


def smooth(model: ir.Model, regions: list[Region], rescalings: Mapping[str, Rescaling]) -> dict[str, str]:
    """Rewrite the model without changing its results. Return the name under which each tensor is now read."""
    rewriter = Rewriter(model)
    chosen = [(region, rescalings[region.name]) for region in regions if region.name in rescalings]
    for region, rescaling in chosen:
        _divide(rewriter, region, rescaling.divisors)
    # Only now are the weights final.
    centred = [(region, each.centres / each.divisors) for region, each in chosen if each.centres is not None]
    readers = [(layer, centres) for region, centres in centred for layer in region.readers]
    responses = side_by_side(lambda pair: response(rewriter, *pair), readers)
    for (layer, _), amounts in zip(readers, responses, strict=True):
        add_bias(rewriter, layer, amounts)
    for region, centres in centred:
        _centre(rewriter, region, centres)
    values = ir.convenience.create_value_mapping(model.graph)
    for region, rescaling in chosen:
        for name, amount in rescaling.shifts.items():
            shift(rewriter, values[name], amount, region.tensors)
    rewriter.finish()
    return {
        layer.input: name_of(rewriter.nodes[layer.name].inputs[layer.input_index])
        for region, _ in chosen
        for layer in region.readers
    }


def is_smoothing(node: ir.Node) -> bool:
    """Whether it is a node that smoothing added, in this job or an earlier one."""
    return bool(re.search(r"_(smoothed(_\d+)?/Mul|centred(_\d+)?/Add)$", node.name or ""))


def _divide(rewriter: Rewriter, region: Region, divisors: Array) -> None:
    for constant in region.constants:
        node = rewriter.nodes[constant.node]
        rank = len(_shape(input_of(node, constant.index)))
        _multiply(rewriter, node, constant.index, _spread(1 / divisors, constant.axis, rank))
    for layer in region.readers:
        _multiply(
            rewriter, rewriter.nodes[layer.name], layer.weight_index, _per_input_channel(layer, divisors)
        )
    if not region.folds:
        first = region.readers[0]
        _insert(rewriter, region, "Mul", _spread(1 / divisors, first.channel_axis, len(first.weight_shape)))


def _centre(rewriter: Rewriter, region: Region, centres: Array) -> None:
    first = region.readers[0]
    source = input_of(rewriter.nodes[first.name], first.input_index)
    producer, centres = source.producer(), _spread(centres, first.channel_axis, len(first.weight_shape))
    others_read = sum(reader.op_type != "Shape" for reader in source.consumers()) > len(region.readers)
    if producer and not others_read and not source.is_graph_output():
        slots = {"LayerNormalization": [2], "Add": [0, 1]}.get(producer.op_type, []) if region.folds else []
        if any(add_to_constant(rewriter, producer, index, -centres) for index in slots):
            return
    _insert(rewriter, region, "Add", -centres)


def _insert(rewriter: Rewriter, region: Region, op: str, operand: Array) -> None:
    first = region.readers[0]
    node = rewriter.nodes[first.name]
    source, dtype = input_of(node, first.input_index), input_of(node, first.weight_index).dtype
    assert dtype is not None
    name = f"{region.name}_{'smoothed' if op == 'Mul' else 'centred'}"
    result = rewriter.add(
        op, [source, rewriter.constant(f"{name}_by", operand.astype(dtype.numpy()))], name, dtype
    )
    result.shape = source.shape
    for layer in region.readers:
        rewriter.nodes[layer.name].replace_input_with(layer.input_index, result)


def _multiply(rewriter: Rewriter, node: ir.Node, index: int, factors: Array) -> None:
    old = input_of(node, index)
    if np.broadcast_shapes(_shape(old), factors.shape) == _shape(old):
        new = rewriter.derive(old, "smoothed", lambda array: array * factors)
    else:  # A scalar grows into one value a channel.
        scalar = constant_of(old)
        new = rewriter.constant(f"{old.name}_smoothed", (scalar * factors).astype(scalar.dtype))
    node.replace_input_with(index, new)


def _shape(constant: ir.Value) -> tuple[int, ...]:
    assert constant.const_value is not None
    return tuple(constant.const_value.shape.numpy())


def _spread(values: Array, axis: int, rank: int) -> Array:
    """Shape a vector so that it broadcasts along `axis`."""
    return values.reshape(-1, *[1] * (-axis - 1 if axis < 0 else rank - axis - 1))


def _per_input_channel(layer: Layer, factors: Array) -> Array:
    if layer.op != "Conv":
        return layer.along(layer.input_axis, factors)
    by_output = np.repeat(factors.reshape(layer.groups, -1), layer.output_channels // layer.groups, axis=0)
    return by_output.reshape(*by_output.shape, *[1] * (len(layer.weight_shape) - 2))
