"""Graphs whose matrices alone are quantized, in the forms that TensorRT-RTX was seen to fuse.

INT4 needs whole blocks, at least two of them, and an even number of outputs. INT8 beside FP16 activations
needs one scale for the matrix, with those of its channels after the product.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from calibrant.errors import CalibrantError
from calibrant_workers.graph.rewrites.opset import opset_of
from calibrant_workers.graph.tensors import is_op
from calibrant_workers.quantization.blocks import block_steps, in_blocks
from calibrant_workers.quantization.fp16 import FLOAT, HALF
from calibrant_workers.quantization.grids import INT8, storable, weight_scales
from calibrant_workers.quantization.layers import MATRIX_PRODUCTS, Layer, find_layers
from calibrant_workers.quantization.matrices import as_matrix, is_one_matrix
from calibrant_workers.quantization.placement import Edge, Placement, place
from calibrant_workers.quantization.qdq import can_scale_after, scale_after
from calibrant_workers.quantization.rewriter import (
    Array,
    Rewriter,
    constant_of,
    input_of,
    is_constant,
    name_of,
    nodes_by_name,
)
from calibrant_workers.quantization.scheme import Quantizer, Scheme

_OPSET, _IR_VERSION = 21, 10  # The first with INT4 and blocks.
_QUIETEST_CHANNEL = 2.0**-8  # Beside the loudest, so that no result nears FP16's least before its scale.


class WeightQuantizer(Quantizer):
    """Its placement has the layers in blocks. Those that the scheme keeps wider get INT8 weights."""

    def __init__(self, model: ir.Model, scheme: Scheme) -> None:
        self._tied = dict(_tied_layers(model))
        self._in_int8: list[Layer] = []
        super().__init__(model, scheme)

    def _place(self, ranges: Mapping[str, float], float_layers: Mapping[str, str]) -> Placement:
        kept = {
            layer.name: "TensorRT takes INT4 weights only as the second of two matrices"
            for layer in find_layers(self.model)
            if layer.op not in MATRIX_PRODUCTS or not is_one_matrix(layer)
        }
        kept |= dict.fromkeys(self._tied, "its weight is the embedding table, which is stored once")
        placement = place(self.model, self.scheme.keep_float, float_layers=kept)
        wider = {
            layer.name: f"it has INT8 weights ({reason})"
            for layer in placement.layers
            if (reason := float_layers.get(layer.name) or self._needs_int8(layer, placement.layers))
        }
        self._in_int8 = [layer for layer in placement.layers if layer.name in wider]
        layers = [layer for layer in placement.layers if layer.name not in wider]
        edges = [Edge(layer.name, layer.input_index, layer.input) for layer in layers]
        return Placement(layers, edges, [], placement.float_layers | wider)

    def _needs_int8(self, layer: Layer, layers: list[Layer]) -> str | None:
        if layer.input_channels <= (block := self.scheme.format.block):
            return f"INT4 needs over {block} input channels"
        if layer.output_channels % 2:
            return "INT4 needs an even number of output channels"
        *others, last = layers
        if layer is last and layer.output_channels > max(
            (each.output_channels for each in others), default=math.inf
        ):
            return "it is the output layer, whose errors nothing averages"
        return None

    def quantize(
        self,
        model: ir.Model,
        placement: Placement,
        factors: Mapping[str, float] | None = None,
        read_in_fp32: Collection[str] = (),
    ) -> None:
        """Codes are read or computed only when the model is saved."""
        rewriter = Rewriter(model)
        stored: dict[tuple[object, ...], list[ir.Value]] = {}  # Layers with one weight share its codes.
        wider = self._in_int8 if placement is self.placement else []  # Not where a few are measured.
        for layer in (*placement.layers, *wider):
            if layer.op == "MatMul" and is_op(input_of(rewriter.nodes[layer.name], 0).producer(), "Reshape"):
                _flatten(rewriter, layer)
            (self._write_int8 if layer in wider else self._write_blocks)(rewriter, layer, stored)
        for name, lookup in self._tied.items():
            if name_of(self._nodes[name].inputs[1]) in self._original.graph.initializers:  # Not smoothed.
                _tie(rewriter, rewriter.nodes[name], input_of(rewriter.nodes[lookup], 0))
        rewriter.finish()
        _raise_opset(model)

    def _write_blocks(
        self, rewriter: Rewriter, layer: Layer, stored: dict[tuple[object, ...], list[ir.Value]]
    ) -> None:
        node, form, path = rewriter.nodes[layer.name], self.scheme.format, self.scheme.blocks.get(layer.name)
        weight, count = input_of(node, 1), -(-layer.input_channels // form.block)
        dtype = weight.dtype or FLOAT

        def blocks() -> Array:
            matrix = as_matrix(layer, layer.weight(self._nodes[layer.name]))[0]
            return in_blocks(matrix.astype(np.float32, copy=False), form.block)

        def scales() -> Array:
            """From the weight as it is now, since the next layer's smoothing may have scaled its outputs."""
            steps = block_steps(blocks(), form) * (np.load(path)["clipping"] if path else 1)
            return storable(
                weight_scales(steps * form.weights.limit, form.weights, nearest=bool(path)), dtype
            )

        def codes() -> Array:
            if path:
                return in_blocks(np.load(path)["codes"], form.block)
            return form.weights.snap(blocks() / scales()[..., None])

        def constant(suffix: str, compute: Callable[[], Array], kind: ir.DataType, width: int) -> ir.Value:
            def tensor() -> ir.TensorProtocol:
                matrix = compute().reshape(layer.output_channels, width)
                return ir.Tensor(
                    np.ascontiguousarray(matrix.T if layer.output_axis else matrix).astype(kind.numpy()), kind
                )

            shape = [width, layer.output_channels] if layer.output_axis else [layer.output_channels, width]
            return rewriter.constant(f"{weight.name}_{suffix}", ir.LazyTensor(tensor, kind, ir.Shape(shape)))

        if (key := (weight, layer.output_axis, form)) not in stored:
            stored[key] = [
                constant("quantized", codes, form.weights.dtype, count * form.block),
                constant("scale", scales, dtype, count),
            ]
        _restore(rewriter, node, stored[key], axis=layer.input_axis, block_size=form.block)
        if missing := count * form.block - layer.input_channels:
            pads = rewriter.constant(f"{layer.name}_pads", np.array([0, missing], np.int64))
            axes = rewriter.constant(f"{layer.name}_axes", np.array([layer.channel_axis], np.int64))
            operands = [node.inputs[0], pads, None, axes]
            node.replace_input_with(0, rewriter.add("Pad", operands, f"{layer.input}_in_blocks", dtype))

    def _write_int8(
        self, rewriter: Rewriter, layer: Layer, stored: dict[tuple[object, ...], list[ir.Value]]
    ) -> None:
        node, exact = rewriter.nodes[layer.name], self._nodes[layer.name]
        weight, peaks = input_of(node, 1), layer.peaks(exact)
        scales = storable(
            weight_scales(np.maximum(peaks, peaks.max() * _QUIETEST_CHANNEL), INT8), weight.dtype or FLOAT
        )
        if (key := (weight, layer.output_axis, INT8)) not in stored:
            steps = layer.along(layer.output_axis, scales.astype(np.float32))
            stored[key] = [
                rewriter.derive(
                    input_of(exact, 1), "quantized", lambda each: INT8.snap(each / steps), INT8.dtype
                )
            ]
        if weight.dtype == HALF and can_scale_after(layer, node):
            # The least of them, so that no result is larger before its own scale than after it.
            single = 2.0 ** math.floor(math.log2(scales.min()))
            _restore(
                rewriter, node, [*stored[key], rewriter.constant(f"{weight.name}_scale", np.float16(single))]
            )
            scale_after(rewriter, layer, scales.astype(np.float32) / single)
        else:
            operands = [*stored[key], rewriter.constant(f"{weight.name}_scale", scales)]
            _restore(rewriter, node, operands, axis=layer.output_axis)


def _flatten(rewriter: Rewriter, layer: Layer) -> None:
    """Or the builder merges attention's heads inside the product, and dequantizes the weight before it."""
    node, integers = rewriter.nodes[layer.name], ir.DataType.INT64
    source, result, readers = input_of(node, 0), node.outputs[0], list(node.outputs[0].uses())
    node.replace_input_with(
        0, rewriter.add("Flatten", [source], f"{layer.input}_rows", source.dtype, axis=-1)
    )
    lead = rewriter.add("Shape", [source], f"{layer.input}_lead", integers, end=-1)
    width = rewriter.constant(f"{layer.name}_width", np.array([layer.output_channels], np.int64))
    shape = rewriter.add("Concat", [lead, width], f"{layer.output}_shape", integers, axis=0)
    shaped = rewriter.add("Reshape", [result, shape], f"{layer.output}_shaped", result.dtype, allowzero=1)
    rewriter.take_over(result, shaped, readers)
    result.shape = None


def _restore(rewriter: Rewriter, node: ir.Node, operands: list[ir.Value], **attributes: int) -> None:
    name, dtype = f"{name_of(node.inputs[1])}_dequantized", operands[1].dtype
    node.replace_input_with(1, rewriter.add("DequantizeLinear", operands, name, dtype, None, **attributes))


def _tied_layers(model: ir.Model) -> Iterator[tuple[str, str]]:
    """Each layer whose matrix is a Gather's table, with that Gather. Exporters store a copy for each."""
    nodes = nodes_by_name(model)
    lookups = [node for node in model.graph if is_op(node, "Gather") and is_constant(node.inputs[0])]
    for layer in find_layers(model):
        shape = ir.Shape([layer.output_channels, layer.input_channels])
        for lookup in lookups if layer.op in MATRIX_PRODUCTS and is_one_matrix(layer) else ():
            if input_of(lookup, 0).shape == shape and np.array_equal(
                constant_of(lookup.inputs[0]), as_matrix(layer, layer.weight(nodes[layer.name]))[0]
            ):
                yield layer.name, name_of(lookup)


def _tie(rewriter: Rewriter, node: ir.Node, table: ir.Value) -> None:
    if is_constant(table) and table.dtype == input_of(node, 1).dtype:
        if not node.attributes.get_int("transB", 0):
            table = rewriter.add("Transpose", [table], f"{table.name}_transposed", table.dtype, perm=[1, 0])
        node.replace_input_with(1, table)


def _raise_opset(model: ir.Model) -> None:
    """From 19, only three operators change their meaning."""
    for node in model.graph.all_nodes() if opset_of(model) < _OPSET else ():
        if is_op(node, "GridSample") and (mode := node.attributes.get_string("mode")):
            node.attributes["mode"] = ir.AttrString("mode", mode.removeprefix("bi"))
        elif is_op(node, "DFT", "GroupNormalization"):
            message = (
                f'INT4 needs opset {_OPSET}, where node "{node.name}" ({node.op_type}) means another thing'
            )
            raise CalibrantError("opset_conversion", f"{message}; export the model at that opset")
    model.opset_imports[""], model.ir_version = (
        max(opset_of(model), _OPSET),
        max(model.ir_version, _IR_VERSION),
    )
