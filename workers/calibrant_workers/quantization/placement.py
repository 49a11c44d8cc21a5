"""Where Q/DQ pairs go, so that TensorRT fuses every one of them into a layer.

Both operands of a layer with weights are quantized, and so is the skip input of a residual Add between
convolutions. Everything else, biases and graph outputs included, stays in float.
"""

import difflib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np
import onnx_ir as ir

from calibrant.errors import SpecError
from calibrant_workers.quantization.layers import (
    CONVOLUTIONS,
    MATRIX_PRODUCTS,
    RECURRENT,
    Layer,
    find_layer,
    find_layers,
)
from calibrant_workers.quantization.rewriter import input_of, is_constant, name_of, nodes_by_name
from calibrant_workers.thread_pool import side_by_side

NARROW_CHANNELS = 16
# In a model that is narrow throughout, leaving narrow layers out would leave nothing to quantize.
NARROW_SHARE = 0.1


@dataclass(frozen=True)
class Edge:
    """One input of one node, which reads `tensor` through its Q/DQ pair."""

    node: str
    index: int
    tensor: str


@dataclass(frozen=True)
class Placement:
    layers: list[Layer]
    edges: list[Edge]
    shared_scales: list[list[str]]
    float_layers: dict[str, str]  # The reason, by node name.

    @property
    def tensors(self) -> list[str]:
        return list(dict.fromkeys(edge.tensor for edge in self.edges))


def place(
    model: ir.Model,
    keep_float: Sequence[str] = (),
    *,
    float_layers: Mapping[str, str] | None = None,
    float_tensors: Mapping[str, str] | None = None,
    fp8: bool = False,
) -> Placement:
    """`float_layers` and `float_tensors` give the reasons for which some must not be quantized."""
    graph, float_tensors = model.graph, float_tensors or {}
    reasons = matching(graph, keep_float) | dict(float_layers or {})
    kept = dict(_unquantizable(graph))
    layers = []
    nodes, every_layer = nodes_by_name(model), find_layers(model)
    obstacles = side_by_side(lambda layer: _obstacle(layer, nodes[layer.name]), every_layer)
    for layer, obstacle in zip(every_layer, obstacles, strict=True):
        reason = reasons.get(layer.name) or obstacle
        if not reason and layer.input in float_tensors:
            reason = f"its input {float_tensors[layer.input]}"
        if reason:
            kept[layer.name] = reason
        else:
            layers.append(layer)
    narrow = _narrow(every_layer)
    without_kernel = {layer.name: why for layer in layers if fp8 and (why := _no_fp8_kernel(layer))}
    if any(layer.name not in narrow | without_kernel for layer in layers):  # Or nothing would be left.
        narrow |= without_kernel
    kept |= {layer.name: narrow[layer.name] for layer in layers if layer.name in narrow}
    layers = [layer for layer in layers if layer.name not in narrow]

    edges = [Edge(layer.name, layer.input_index, layer.input) for layer in layers]
    edges += [
        edge
        for edge in skip_edges(graph, layers).values()
        if edge.tensor not in float_tensors and edge.node not in reasons
    ]
    quantized = {edge.tensor for edge in edges}
    edges += [edge for edge in _pool_edges(graph, quantized) if edge.node not in reasons]
    return Placement(layers, edges, _shared_scales(graph, quantized), kept)


def matching(graph: ir.Graph, patterns: Sequence[str]) -> dict[str, str]:
    names = {name_of(node): [name_of(node), *map(name_of, node.outputs)] for node in graph.all_nodes()}
    matched: dict[str, str] = {}
    for pattern in patterns:
        # Brackets are common in names, so an exact name matches too.
        hits = [
            n for n, known in names.items() if any(k == pattern or fnmatchcase(k, pattern) for k in known)
        ]
        if not hits:
            layers = [name_of(node) for node in graph if find_layer(node)] or list(names)
            nearest = ", ".join(difflib.get_close_matches(pattern.strip("*"), layers, n=3, cutoff=0))
            raise SpecError(
                "keep_float_unmatched",
                f'keep_float pattern "{pattern}" matches no node; patterns match whole node or output names, '
                f"with * for any text, and the nearest layers are {nearest}",
            )
        matched |= dict.fromkeys(hits, f'it matches the keep_float pattern "{pattern}"')
    return matched


def _unquantizable(graph: ir.Graph) -> Iterator[tuple[str, str]]:
    for node in graph.all_nodes():
        has_weight = any(map(is_constant, node.inputs[:2]))
        if node.op_type in RECURRENT or (node.op_type == "Einsum" and has_weight):
            yield name_of(node), f"TensorRT has no INT8 {node.op_type}"
        elif node.op_type in CONVOLUTIONS + MATRIX_PRODUCTS and node.graph is not graph:
            yield name_of(node), "it is inside control flow, where activations are not observed"
        elif node.op_type in CONVOLUTIONS and not find_layer(node):
            yield name_of(node), "its weight is not a constant, or its input is"
        elif node.op_type in MATRIX_PRODUCTS and has_weight and not find_layer(node):
            yield name_of(node), "it multiplies by a vector, or has no activation"


def _obstacle(layer: Layer, node: ir.Node) -> str | None:
    weight = input_of(node, layer.weight_index).const_value
    assert weight is not None
    if weight.dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
        return f"its weight is {weight.dtype.numpy()}"
    if not np.isfinite(layer.peaks(node)).all():
        return "its weight holds NaN or infinity"
    if layer.op == "ConvTranspose" and layer.groups > 1:
        return "a grouped transposed convolution has no axis of output channels to scale along"
    return None


def _no_fp8_kernel(layer: Layer) -> str | None:
    if layer.op not in CONVOLUTIONS:
        return None
    lacking = {
        "a transposed convolution": layer.op == "ConvTranspose",
        "a convolution in groups": layer.groups > 1,
        "a filter of over 32 elements": math.prod(layer.weight_shape[2:]) > 32,
        "a convolution of 16 channels or fewer": min(layer.input_channels, layer.output_channels) <= 16,
    }
    return next(
        (f"classic TensorRT has no FP8 kernel for {what}" for what, holds in lacking.items() if holds), None
    )


def _narrow(layers: list[Layer]) -> dict[str, str]:
    """Layers whose Q/DQ pair would cost more time than INT8 saves."""
    first_convolution = next((layer for layer in layers if layer.op == "Conv"), None)
    narrow = [
        layer
        for layer in layers
        if layer is not first_convolution
        and min(layer.input_channels, layer.output_channels) < NARROW_CHANNELS
    ]
    if sum(layer.size for layer in narrow) > NARROW_SHARE * sum(layer.size for layer in layers):
        return {}
    reason = f"it has under {NARROW_CHANNELS} input or output channels, so INT8 would not be faster"
    return {layer.name: reason for layer in narrow}


def skip_edges(graph: ir.Graph, layers: Iterable[Layer]) -> dict[str, Edge]:
    """By the convolution that takes in the Add. Where a float one can take it in, no pair is needed."""
    quantized, edges = {layer.name for layer in layers if layer.op == "Conv"}, {}
    depth: dict[ir.Value | None, int] = {}
    for node in graph:
        below = max((depth.get(value, 0) for value in node.inputs), default=0)
        depth |= dict.fromkeys(node.outputs, below + (node.op_type in CONVOLUTIONS))
        if node.op_type != "Add" or any(map(is_constant, node.inputs)) or not _feeds_float_ops(node):
            continue
        left, right = input_of(node, 0), input_of(node, 1)
        behind = {index: name for index in (0, 1) if (name := _convolution_behind(input_of(node, index)))}
        if behind and quantized.issuperset(behind.values()) and not broadcasts(left, right):
            fused = max(behind, key=lambda index: depth[node.inputs[index]])
            edges[behind[fused]] = Edge(name_of(node), 1 - fused, name_of(node.inputs[1 - fused]))
    return edges


def _feeds_float_ops(node: ir.Node) -> bool:
    """Whether a sum is worth quantizing for: a graph output or attention scores are not."""
    output = node.outputs[0]
    return not output.is_graph_output() and all(reader.op_type != "Softmax" for reader in output.consumers())


def _convolution_behind(value: ir.Value) -> str | None:
    producer = value.producer()
    if producer is None or len(value.uses()) != 1:
        return None
    if producer.op_type == "BatchNormalization":
        return _convolution_behind(input_of(producer, 0))
    return producer.name if producer.op_type == "Conv" else None


def broadcasts(left: ir.Value, right: ir.Value) -> bool:
    if left.shape is None or right.shape is None:
        return False
    return len(left.shape) != len(right.shape) or any(
        isinstance(a, int) and isinstance(b, int) and a != b
        for a, b in zip(left.shape, right.shape, strict=True)
    )


def _pool_edges(graph: ir.Graph, quantized: set[str]) -> Iterator[Edge]:
    for node in graph:
        pools = node.op_type in ("MaxPool", "AveragePool")
        if pools and {name_of(node.inputs[0]), name_of(node.outputs[0])} <= quantized:
            yield Edge(name_of(node), 0, name_of(node.inputs[0]))


def _shared_scales(graph: ir.Graph, quantized: set[str]) -> list[list[str]]:
    """TensorRT moves a Q back through Concat and MaxPool; unequal scales would force a second one."""
    groups: list[set[str]] = []
    for node in graph:
        if node.op_type in ("Concat", "MaxPool") and name_of(node.outputs[0]) in quantized:
            group = {name_of(value) for value in (*node.inputs, node.outputs[0])} & quantized
            touching = [other for other in groups if other & group]
            groups = [other for other in groups if other not in touching] + [group.union(*touching)]
    return [sorted(group) for group in groups if len(group) > 1]
