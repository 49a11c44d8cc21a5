"""Writing quantized weights beside float activations, in the forms that TensorRT-RTX was seen to fuse."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx_ir as ir

from calibrant.errors import CalibrantError
from calibrant_workers.arrays import Array
from calibrant_workers.graph.rewrites.opset import opset_of
from calibrant_workers.graph.tensors import is_op
from calibrant_workers.quantization.blocks import block_steps, in_blocks
from calibrant_workers.quantization.fp16 import FLOAT, HALF
from calibrant_workers.quantization.grids import INT8, Format, storable, weight_scales
from calibrant_workers.quantization.layers import Layer
from calibrant_workers.quantization.matrices import as_matrix
from calibrant_workers.quantization.qdq import can_scale_after, scale_after
from calibrant_workers.quantization.rewriter import Rewriter, input_of, is_constant, name_of

_OPSET, _IR_VERSION = 21, 10  # The first with INT4 and blocks.
_QUIETEST_CHANNEL = 2.0**-8  # Beside the loudest, so that no result nears FP16's least before its scale.


class WeightWriter(Rewriter):
    """Codes are read or computed only when the model is saved. `exact` is a layer's node before FP16."""

    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        _raise_opset(model)
        self._stored: dict[tuple[object, ...], list[ir.Value]] = {}  # Layers with one weight share them.

    def in_blocks(self, layer: Layer, exact: ir.Node, form: Format, tuned: Path | None) -> None:
        """The builder takes only whole blocks, so zeros fill the last one, and the input."""
        node, grid, count = self._flattened(layer), form.weights, -(-layer.input_channels // form.block)
        weight = input_of(node, 1)
        dtype = weight.dtype or FLOAT

        def blocks() -> Array:
            return in_blocks(np.asarray(as_matrix(layer, layer.weight(exact))[0], np.float32), form.block)

        def scales() -> Array:
            """From the weight as it is now, since the next layer's smoothing may have scaled its outputs."""
            steps = block_steps(blocks(), form) * (np.load(tuned)["clipping"] if tuned else 1)
            return storable(weight_scales(steps * grid.limit, grid, nearest=bool(tuned)), dtype)

        def codes() -> Array:
            if tuned:
                return in_blocks(np.load(tuned)["codes"], form.block)
            return grid.snap(blocks() / scales()[..., None])

        if (key := (weight, layer.output_axis, grid)) not in self._stored:
            self._stored[key] = [
                self.constant(
                    f"{weight.name}_quantized", _lazy(layer, codes, grid.dtype, count * form.block)
                ),
                self.constant(f"{weight.name}_scale", _lazy(layer, scales, dtype, count)),
            ]
        self._restore(node, self._stored[key], axis=layer.input_axis, block_size=form.block)
        if missing := count * form.block - layer.input_channels:
            pads = self.constant(f"{layer.name}_pads", np.array([0, missing], np.int64))
            axes = self.constant(f"{layer.name}_axes", np.array([layer.channel_axis], np.int64))
            padded = self.add("Pad", [node.inputs[0], pads, None, axes], f"{layer.input}_in_blocks", dtype)
            node.replace_input_with(0, padded)

    def in_int8(self, layer: Layer, exact: ir.Node) -> None:
        """At one token, it fuses only with one scale, and those of its channels after the product."""
        node, peaks = self._flattened(layer), layer.peaks(exact)
        weight = input_of(node, 1)
        floored = np.maximum(peaks, peaks.max() * _QUIETEST_CHANNEL)
        scales = storable(weight_scales(floored, INT8), weight.dtype or FLOAT)
        steps, name = layer.along(layer.output_axis, scales.astype(np.float32)), f"{weight.name}_scale"
        if (key := (weight, layer.output_axis, INT8)) not in self._stored:
            codes = self.derive(input_of(exact, 1), "quantized", lambda w: INT8.snap(w / steps), INT8.dtype)
            self._stored[key] = [codes]
        if weight.dtype == HALF and can_scale_after(layer, node):
            # The least of them, so that no result is larger before its own scale than after it.
            single = 2.0 ** math.floor(math.log2(scales.min()))
            self._restore(node, [*self._stored[key], self.constant(name, np.float16(single))])
            scale_after(self, layer, steps.ravel() / single)
        else:
            self._restore(node, [*self._stored[key], self.constant(name, scales)], axis=layer.output_axis)

    def tie(self, layer: Layer, lookup: str) -> None:
        """Let a layer read a Gather's table, which the engine then holds once."""
        node, table = self.nodes[layer.name], input_of(self.nodes[lookup], 0)
        if not is_constant(table) or table.dtype != input_of(node, 1).dtype:
            return
        if layer.output_channels % 2 and not any(node.inputs[2:]):  # The builder would pad a copy of its own.
            if table.shape and table.shape[0] == layer.output_channels:
                self.nodes[lookup].replace_input_with(0, table := self._with_spare_row(table))
            self._without_last_output(node)
        if not node.attributes.get_int("transB", 0):
            table = self.add("Transpose", [table], f"{table.name}_transposed", table.dtype, perm=[1, 0])
        node.replace_input_with(1, table)

    def _with_spare_row(self, table: ir.Value) -> ir.Value:
        rows = table.const_value
        assert rows is not None
        shape = ir.Shape(np.add(rows.shape.numpy(), (1, 0)).tolist())
        padded = ir.LazyTensor(lambda: ir.Tensor(np.pad(rows.numpy(), ((0, 1), (0, 0)))), rows.dtype, shape)
        return self.constant(f"{table.name}_even", padded)

    def _without_last_output(self, node: ir.Node) -> None:
        result, readers = node.outputs[0], list(node.outputs[0].uses())
        first, last = (self.constant(f"{node.name}_bound", np.array([each], np.int64)) for each in (0, -1))
        own = self.add("Slice", [result, first, last, last], f"{result.name}_own", result.dtype)
        self.take_over(result, own, readers)
        result.shape = None

    def _flattened(self, layer: Layer) -> ir.Node:
        """Or the builder merges attention's heads in the product, and dequantizes the weight before it."""
        node, integers = self.nodes[layer.name], ir.DataType.INT64
        source, result, readers = input_of(node, 0), node.outputs[0], list(node.outputs[0].uses())
        if layer.op == "MatMul" and is_op(source.producer(), "Reshape"):
            rows = self.add("Flatten", [source], f"{layer.input}_rows", source.dtype, axis=-1)
            node.replace_input_with(0, rows)
            lead = self.add("Shape", [source], f"{layer.input}_lead", integers, end=-1)
            width = self.constant(f"{layer.name}_width", np.array([layer.output_channels], np.int64))
            shape = self.add("Concat", [lead, width], f"{layer.output}_shape", integers, axis=0)
            shaped = self.add("Reshape", [result, shape], f"{layer.output}_shaped", result.dtype, allowzero=1)
            self.take_over(result, shaped, readers)
            result.shape = None
        return node

    def _restore(self, node: ir.Node, operands: list[ir.Value], **attributes: int) -> None:
        name, dtype = f"{name_of(node.inputs[1])}_dequantized", operands[1].dtype
        node.replace_input_with(1, self.add("DequantizeLinear", operands, name, dtype, None, **attributes))


def _lazy(layer: Layer, compute: Callable[[], Array], dtype: ir.DataType, width: int) -> ir.LazyTensor:
    """What has `width` values for each output channel, laid out as the layer's weight is."""

    def tensor() -> ir.TensorProtocol:
        matrix = np.moveaxis(compute().reshape(layer.output_channels, width), 0, layer.output_axis)
        return ir.Tensor(np.ascontiguousarray(matrix).astype(dtype.numpy()), dtype)

    shape = [width, layer.output_channels] if layer.output_axis else [layer.output_channels, width]
    return ir.LazyTensor(tensor, dtype, ir.Shape(shape))


def _raise_opset(model: ir.Model) -> None:
    """From 19, only three operators change their meaning."""
    for node in model.graph.all_nodes() if opset_of(model) < _OPSET else ():
        if is_op(node, "GridSample") and (mode := node.attributes.get_string("mode")):
            node.attributes["mode"] = ir.AttrString("mode", mode.removeprefix("bi"))
        elif is_op(node, "DFT", "GroupNormalization"):
            cause = f'INT4 needs opset {_OPSET}, which changes node "{node.name}" ({node.op_type})'
            raise CalibrantError("opset_conversion", f"{cause}; export the model at that opset")
    model.opset_imports[""] = max(opset_of(model), _OPSET)
    model.ir_version = max(model.ir_version, _IR_VERSION)
