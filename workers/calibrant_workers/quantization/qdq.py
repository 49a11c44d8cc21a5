"""Writing Q/DQ into a graph: symmetric, activations per tensor, weights per output channel."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from calibrant_workers.arrays import Array
from calibrant_workers.quantization.grids import (
    FP16_MAX,
    FP16_SMALLEST_NORMAL,
    Grid,
    QuantizedWeight,
    storable,
)
from calibrant_workers.quantization.layers import Layer
from calibrant_workers.quantization.placement import Placement
from calibrant_workers.quantization.rewriter import Rewriter, constant_of, input_of, is_constant, name_of


def activation_scales(placement: Placement, ranges: Mapping[str, float], grid: Grid) -> dict[str, float]:
    scales = {tensor: ranges[tensor] / grid.limit for tensor in placement.tensors}
    for group in placement.shared_scales:
        scales |= dict.fromkeys(group, max(scales[tensor] for tensor in group))
    return scales


def insert_qdq(
    model: ir.Model,
    placement: Placement,
    scales: Mapping[str, float],
    weights: Mapping[str, QuantizedWeight],
    grid: Grid,
    factors: Mapping[str, float],
    scaled_after: Collection[str] = (),
    read_in_fp32: Collection[str] = (),
) -> None:
    """Each pair takes the float type of the node it feeds, so this may follow the conversion to FP16.

    `factors` says by layer what that conversion multiplied its input by. The Q of a tensor in
    `read_in_fp32` comes before that tensor's Cast to FP16.
    """
    editor = Rewriter(model)

    def parameters(name: str, scale: Array, dtype: ir.DataType | None) -> list[ir.Value]:
        return [
            editor.constant(f"{name}_scale", storable(scale, dtype or ir.DataType.FLOAT)),
            editor.constant(f"{name}_zero_point", np.zeros(scale.shape, grid.dtype.numpy())),
        ]

    passed: list[ir.Node] = []
    pairs: dict[ir.Value, ir.Value] = {}
    dtypes: dict[str, ir.DataType | None] = {}
    for layer in placement.layers:
        # A weight's type is always known, even where shape inference gave up on the activation.
        node = editor.nodes[layer.name]
        dtypes[layer.name] = input_of(node, layer.weight_index).dtype
    for edge in placement.edges:
        node = editor.nodes[edge.node]
        source = input_of(node, edge.index)
        if source not in pairs:
            dtype = dtypes.get(edge.node) or source.dtype
            scale = scales[edge.tensor] * factors.get(edge.node, 1)
            shared = parameters(edge.tensor, np.asarray(scale), dtype)
            operands, cast = [source, *shared], source.producer()
            if cast and cast.op_type == "Cast" and name_of(cast.inputs[0]) in read_in_fp32:
                operands = [
                    input_of(cast, 0),
                    *parameters(edge.tensor, constant_of(shared[0]), ir.DataType.FLOAT),
                ]
                passed.append(cast)
            codes = editor.add("QuantizeLinear", operands, f"{edge.tensor}_quantized", grid.dtype)
            pairs[source] = editor.add(
                "DequantizeLinear", [codes, *shared], f"{edge.tensor}_dequantized", dtype
            )
        node.replace_input_with(edge.index, pairs[source])
    editor.graph.remove([cast for cast in passed if not cast.outputs[0].uses()], safe=True)

    restored: dict[tuple[QuantizedWeight, ir.DataType | None, float | None], ir.Value] = {}
    for layer in placement.layers:
        node, weight, dtype = editor.nodes[layer.name], weights[layer.name], dtypes[layer.name]
        single = None
        if layer.name in scaled_after and dtype == ir.DataType.FLOAT16 and can_scale_after(layer, node):
            single = _single_scale(layer, weight, scales[layer.input] * factors.get(layer.name, 1), grid)
        if (weight, dtype, single) not in restored:
            name = name_of(node.inputs[layer.weight_index])
            operands = [
                editor.constant(f"{name}_quantized", weight.codes),
                *parameters(name, np.asarray(single or weight.scales), dtype),
            ]
            axis: dict[str, Any] = {} if single else {"axis": layer.output_axis}
            restored[weight, dtype, single] = editor.add(
                "DequantizeLinear", operands, f"{name}_dequantized", dtype, **axis
            )
        node.replace_input_with(layer.weight_index, restored[weight, dtype, single])
        if single:
            scale_after(editor, layer, weight.scales / single)
    editor.finish()


def can_scale_after(layer: Layer, node: ir.Node) -> bool:
    has_plain_bias = (
        all(map(is_constant, filter(None, node.inputs[2:]))) and node.attributes.get_float("beta", 1) == 1
    )
    return layer.weight_index == 1 and has_plain_bias


def _single_scale(layer: Layer, weight: QuantizedWeight, input_scale: float, grid: Grid) -> float | None:
    """A power of two, which leaves the channels' scales exact, and with which no input can overflow FP16."""
    others = tuple(axis for axis in range(weight.codes.ndim) if axis != layer.output_axis)
    most = np.abs(weight.codes.astype(np.float32)).sum(others).max() * (grid.limit + 1) * input_scale
    top = float(weight.scales.max())
    scale = 2.0 ** math.floor(
        math.log2(min(FP16_MAX / 2 / max(most, 1e-30), max(top, FP16_SMALLEST_NORMAL), 1))
    )
    return scale if scale >= FP16_SMALLEST_NORMAL and top / scale <= FP16_MAX else None


def scale_after(editor: Rewriter, layer: Layer, scales: Array) -> None:
    node = editor.nodes[layer.name]
    result = value = node.outputs[0]
    readers = list(result.uses())
    steps = [("Mul", scales), *(("Add", constant_of(bias)) for bias in node.inputs[2:] if bias)]
    node.resize_inputs(2)
    for op, operand in steps:
        shaped = layer.along(1, operand) if layer.op == "Conv" else operand
        constant = editor.constant(f"{layer.name}_{op}_by", shaped.astype(np.float16))
        value = editor.add(op, [value, constant], f"{layer.output}_{op}", ir.DataType.FLOAT16)
    editor.take_over(result, value, readers)
