"""Layers with weights, and the axes that quantization cares about."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from calibrant_workers.arrays import Array
from calibrant_workers.quantization.rewriter import channel_peaks, constant_of, input_of, is_constant, name_of

CONVOLUTIONS = ("Conv", "ConvTranspose")
MATRIX_PRODUCTS = ("Gemm", "MatMul")
RECURRENT = ("GRU", "LSTM", "RNN")
TENSOR_PRODUCTS = (*MATRIX_PRODUCTS, "Einsum")
ALL_PRODUCTS = (*TENSOR_PRODUCTS, *RECURRENT)  # TensorRT-RTX refuses them in FP32 for sm75.


@dataclass(frozen=True)
class Layer:
    """Holds names, not nodes, so that it stays true for copies of the graph."""

    name: str
    op: str
    input: str
    output: str
    weight_index: int
    weight_shape: tuple[int, ...]
    output_axis: int  # The weight's axis of output channels.
    input_axis: int  # The weight's axis of input channels.
    channel_axis: int  # The activation's axis of input channels.
    groups: int
    is_padded: bool

    @property
    def input_index(self) -> int:
        return 1 - self.weight_index

    @property
    def input_channels(self) -> int:
        return self.weight_shape[self.input_axis] * (self.groups if self.op == "Conv" else 1)

    @property
    def output_channels(self) -> int:
        return self.weight_shape[self.output_axis] * (self.groups if self.op == "ConvTranspose" else 1)

    @property
    def size(self) -> int:
        return int(np.prod(self.weight_shape))

    @property
    def multiply_adds_per_value(self) -> int:
        """For each value of the output or, in a transposed convolution, of the input."""
        if self.op in CONVOLUTIONS:
            return self.size // self.weight_shape[0]
        return self.input_channels

    def weight(self, node: ir.Node) -> Array:
        return constant_of(node.inputs[self.weight_index])

    def peaks(self, node: ir.Node) -> Array:
        """Of the weight, by output channel."""
        return channel_peaks(input_of(node, self.weight_index), self.output_axis)

    def along(self, axis: int, values: Array) -> Array:
        """Shape a vector so that it broadcasts along one axis of the weight."""
        return values.reshape([-1 if index == axis else 1 for index in range(len(self.weight_shape))])


def find_layers(model: ir.Model) -> list[Layer]:
    return [layer for node in model.graph if (layer := find_layer(node))]


def multiply_adds(model: ir.Model) -> Iterator[tuple[str, str, int]]:
    """Each node with weights, a tensor of it, and the multiply-adds for each value of that tensor."""
    for node in model.graph:
        weights = [each.const_value for each in node.inputs[:3] if each and each.const_value is not None]
        if layer := find_layer(node):
            yield (
                layer.name,
                layer.input if layer.op == "ConvTranspose" else layer.output,
                layer.multiply_adds_per_value,
            )
        elif node.op_type in RECURRENT and len(weights) == 2:
            yield (
                name_of(node),
                name_of(node.inputs[0]),
                sum(each.size for each in weights) // weights[0].shape.numpy()[2],
            )
        elif node.op_type == "Einsum" and len(weights) == 1 and len(node.inputs) == 2:
            *terms, kept = re.split(",|->", node.attributes.get_string("equation", "").replace(" ", ""))
            own = terms[is_constant(node.inputs[1])] if len(terms) == 2 else ""
            sizes = zip(own, weights[0].shape.numpy(), strict=False) if "." not in own else ()
            yield (
                name_of(node),
                name_of(node.outputs[0]),
                math.prod(size for axis, size in sizes if axis not in kept),
            )


def find_layer(node: ir.Node) -> Layer | None:
    """Describe a convolution or matrix product of one activation and one constant of two axes or more."""
    if node.domain or node.op_type not in CONVOLUTIONS + MATRIX_PRODUCTS:
        return None
    constant = [is_constant(value) for value in node.inputs[:2]]
    if sum(constant) != 1 or (constant[0] and node.op_type in CONVOLUTIONS):
        return None
    weight_index = constant.index(True)
    tensor = input_of(node, weight_index).const_value
    assert tensor is not None
    shape = tuple(tensor.shape.numpy())
    if len(shape) < 2:
        return None
    if node.op_type in CONVOLUTIONS:
        output_axis, input_axis = (0, 1) if node.op_type == "Conv" else (1, 0)
        channel_axis = 1
    else:
        transposed = [bool(node.attributes.get_int(flag, 0)) for flag in ("transA", "transB")]
        rows, columns = len(shape) - 2, len(shape) - 1
        sums_over_rows = (weight_index == 1) != transposed[weight_index]
        output_axis, input_axis = (columns, rows) if sums_over_rows else (rows, columns)
        channel_axis = -1 if (weight_index == 1) != transposed[1 - weight_index] else -2
    return Layer(
        name=name_of(node),
        op=node.op_type,
        input=name_of(node.inputs[1 - weight_index]),
        output=name_of(node.outputs[0]),
        weight_index=weight_index,
        weight_shape=shape,
        output_axis=output_axis,
        input_axis=input_axis,
        channel_axis=channel_axis,
        groups=node.attributes.get_int("group", 1),
        is_padded=any(node.attributes.get_ints("pads", []))
        or (node.attributes.get_string("auto_pad", "").startswith("SAME") and math.prod(shape[2:]) > 1),
    )
