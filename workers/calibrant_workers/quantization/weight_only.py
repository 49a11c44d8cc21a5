"""Which matrices get INT4 weights in blocks, and which something wider, beside float activations."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from calibrant_workers.graph.tensors import is_op
from calibrant_workers.quantization.grids import FORMATS
from calibrant_workers.quantization.layers import MATRIX_PRODUCTS, Layer, find_layers
from calibrant_workers.quantization.matrices import as_matrix, is_one_matrix
from calibrant_workers.quantization.placement import Edge, Placement, place
from calibrant_workers.quantization.rewriter import constant_of, input_of, is_constant, name_of, nodes_by_name
from calibrant_workers.quantization.scheme import Quantizer, Scheme
from calibrant_workers.quantization.weight_qdq import WeightWriter


class WeightQuantizer(Quantizer):
    """Its placement has the layers in blocks. Those that the scheme keeps wider get INT8 weights."""

    def __init__(self, model: ir.Model, scheme: Scheme) -> None:
        self._tied = dict(tied_layers(model))
        super().__init__(model, scheme)

    def _place(self, ranges: Mapping[str, float], float_layers: Mapping[str, str]) -> Placement:
        placement, self._in_int8 = place_int4(self.model, self.scheme.keep_float, self._tied, float_layers)
        return placement

    def quantize(
        self,
        model: ir.Model,
        placement: Placement,
        factors: Mapping[str, float] | None = None,
        read_in_fp32: Collection[str] = (),
    ) -> None:
        writer, scheme = WeightWriter(model), self.scheme
        for layer in placement.layers:
            writer.in_blocks(layer, self._nodes[layer.name], scheme.format, scheme.blocks.get(layer.name))
        for layer in self._in_int8 if placement is self.placement else ():  # Not where a few are measured.
            writer.in_int8(layer, self._nodes[layer.name])
        for layer, lookup in self._tied.items():
            is_smoothed = name_of(self._nodes[layer.name].inputs[1]) not in self._original.graph.initializers
            if not is_smoothed:
                writer.tie(layer, lookup)
        writer.finish()


def place_int4(
    model: ir.Model, keep_float: Sequence[str], tied: Iterable[Layer], wide: Mapping[str, str]
) -> tuple[Placement, list[Layer]]:
    """The layers in blocks, and those with INT8 weights."""
    kept = {
        layer.name: "TensorRT takes INT4 weights only as the second of two matrices"
        for layer in find_layers(model)
        if layer.op not in MATRIX_PRODUCTS or not is_one_matrix(layer)
    }
    kept |= {layer.name: "its weight is the embedding table, which is stored once" for layer in tied}
    placement = place(model, keep_float, float_layers=kept)
    wider = {
        layer.name: f"it has INT8 weights ({reason})"
        for layer in placement.layers
        if (reason := wide.get(layer.name) or _needs_int8(layer, placement.layers))
    }
    layers = [layer for layer in placement.layers if layer.name not in wider]
    edges = [Edge(layer.name, layer.input_index, layer.input) for layer in layers]
    in_int8 = [layer for layer in placement.layers if layer.name in wider]
    return Placement(layers, edges, [], placement.float_layers | wider), in_int8


def _needs_int8(layer: Layer, layers: list[Layer]) -> str | None:
    if layer.input_channels <= (block := FORMATS["int4"].block):
        return f"INT4 needs over {block} input channels"
    if layer.output_channels % 2:
        return "INT4 needs an even number of output channels"
    *others, last = layers
    if layer is last and others and all(each.output_channels < layer.output_channels for each in others):
        return "it is the output layer, whose errors nothing averages"
    return None


def tied_layers(model: ir.Model) -> Iterator[tuple[Layer, str]]:
    """Each layer whose matrix is a Gather's table, with that Gather. Exporters store a copy for each."""
    nodes = nodes_by_name(model)
    lookups = [node for node in model.graph if is_op(node, "Gather") and is_constant(node.inputs[0])]
    for layer in find_layers(model):
        shape = ir.Shape([layer.output_channels, layer.input_channels])
        for lookup in lookups if layer.op in MATRIX_PRODUCTS and is_one_matrix(layer) else ():
            if input_of(lookup, 0).shape == shape and np.array_equal(
                constant_of(lookup.inputs[0]), as_matrix(layer, layer.weight(nodes[layer.name]))[0]
            ):
                yield layer, name_of(lookup)
