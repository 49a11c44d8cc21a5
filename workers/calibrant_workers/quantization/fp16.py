"""Turning a graph to FP16 and back, with its inputs and outputs as they were."""

from collections.abc import Collection
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir

from calibrant_workers.arrays import Array
from calibrant_workers.graph.tensors import all_values, is_foreign, is_op
from calibrant_workers.quantization.grids import FP16_MAX
from calibrant_workers.quantization.layers import ALL_PRODUCTS
from calibrant_workers.quantization.rewriter import Rewriter, is_constant, name_of, peak

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_NEVER = {
    *("GridSample", "Range", "RoiAlign"),  # Coordinates and scale factors lose too much in FP16.
    *("DequantizeLinear", "QuantizeLinear"),  # Existing Q/DQ keeps its types.
    # An output's type depends on an input's, in a way that the schema does not show.
    *("Bernoulli", "BitCast", "EyeLike", "LinearAttention", "RandomNormalLike", "RandomUniformLike"),
    *("Optional", "OptionalGetElement", "OptionalHasElement"),
}
_FIRST_INPUT_ONLY = {"Dropout", "OneHot", "Resize"}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "precision")


def is_fp16(model: ir.Model) -> bool:
    """Whether its author has already chosen what runs in FP16."""
    sizes = {FLOAT: 0, HALF: 0}
    for value in model.graph.initializers.values():
        if value.const_value is not None and value.const_value.dtype in sizes:
            sizes[value.const_value.dtype] += value.const_value.size
    return sizes[HALF] > sizes[FLOAT]


def fp32_products(model: ir.Model) -> list[str]:
    return products_in(model, FLOAT)


def products_in(model: ir.Model, dtype: ir.DataType) -> list[str]:
    return [
        name_of(node)
        for node in model.graph.all_nodes()
        if node.op_type in ALL_PRODUCTS and any(v and v.dtype == dtype for v in node.inputs)
    ]


def convert_to_fp16(model: ir.Model, fp32_nodes: Collection[str]) -> None:
    """Inside control flow, where nothing is measured, only the matrix products turn: sm75 needs that."""
    editor, opset = Rewriter(model), model.opset_imports[""]
    for graph in reversed(list(model.graphs())):
        nodes = [node for node in graph if graph is model.graph or node.op_type in ALL_PRODUCTS]
        _convert(editor, graph, [node for node in nodes if node.name not in fp32_nodes], opset)
    editor.finish()


def _convert(editor: Rewriter, graph: ir.Graph, nodes: list[ir.Node], opset: int) -> None:
    halves: dict[ir.Value, ir.Value] = {}

    def half_of(value: ir.Value) -> ir.Value:
        if value not in halves:
            halves[value] = (
                editor.derive(value, "fp16", _saturate, HALF)
                if is_constant(value)
                else editor.add("Cast", [value], f"{value.name}_fp16", HALF, graph, to=HALF.value)
            )
        return halves[value]

    narrowed: list[ir.Value] = []
    fp16_readers: set[tuple[ir.Node, int]] = set()
    for node in nodes:
        inputs, outputs = convertible(node, opset)
        for index in inputs:
            value = node.inputs[index]
            assert value is not None
            node.replace_input_with(index, half_of(value))
            fp16_readers.add((node, index))
        halves |= {value: value for value in outputs}
        narrowed += outputs

    for value in narrowed:
        fp32_readers = [use for use in value.uses() if tuple(use) not in fp16_readers]
        value.type = ir.TensorType(HALF)
        if fp32_readers or value.is_graph_output():
            wide = editor.add("Cast", [value], f"{value.name}_fp32", FLOAT, graph, to=FLOAT.value)
            editor.take_over(value, wide, fp32_readers)


def widen(model: ir.Model) -> list[ir.Value]:
    """Turn every FP16 value to FP32, and return them."""
    rewriter, graph = Rewriter(model), model.graph
    for node in graph.all_nodes():
        _widen_attributes(node)
    halves = [value for value in all_values(model) if value.dtype == HALF]
    for value in halves:
        if value in graph.inputs:
            readers = list(value.uses())
            wide = rewriter.add("Cast", [value], f"{value.name}_wide", FLOAT, to=FLOAT.value)
            for reader, index in readers:
                reader.replace_input_with(index, wide)
            continue
        if value.is_initializer():
            value.const_value = rewriter.changed(value, lambda array: array, FLOAT)
        # Values may share a type object, so it is replaced and not changed.
        wider = ir.TensorType(FLOAT)
        value.type = ir.SequenceType(wider) if isinstance(value.type, ir.SequenceType) else wider
        if value in graph.outputs:
            rewriter.take_over(value, rewriter.add("Cast", [value], "half", HALF, to=HALF.value), [])
    rewriter.finish()
    return halves


def _widen_attributes(node: ir.Node) -> None:
    for name, attribute in list(node.attributes.items()):
        if name in _TYPE_ATTRIBUTES and attribute.value == HALF.value:
            node.attributes[name] = ir.AttrInt64(name, FLOAT.value)
            if is_op(node, "Cast"):
                node.outputs[0].type = ir.TensorType(HALF)
        elif attribute.type == ir.AttributeType.TENSOR and attribute.as_tensor().dtype == HALF:
            wide = attribute.as_tensor().numpy().astype(FLOAT.numpy())
            node.attributes[name] = ir.AttrTensor(name, ir.Tensor(wide))


def _saturate(array: Array) -> Array:
    if peak(array) <= FP16_MAX:
        return array
    return np.where(np.isinf(array), array, array.clip(-FP16_MAX, FP16_MAX))


def convertible(node: ir.Node, opset: int) -> tuple[list[int], list[ir.Value]]:
    """The inputs that may turn to FP16, and the outputs that then do."""
    has_subgraph = any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())
    if (
        node.domain
        or is_foreign(node)
        or has_subgraph
        or node.op_type in _NEVER
        or "Sequence" in node.op_type
    ):
        return [], []
    input_types, output_types = _half_type_names(node.op_type, opset)
    if node.op_type in _FIRST_INPUT_ONLY:
        input_types = (input_types[0], *[None] * len(node.inputs))

    def type_at(names: tuple[str | None, ...], index: int) -> str | None:
        return names[min(index, len(names) - 1)] if names else None  # The last one may be variadic.

    present = {
        index: value for index, value in enumerate(node.inputs) if value and type_at(input_types, index)
    }
    if any(value.dtype is None for value in present.values()):
        return [], []
    inputs = [index for index, value in present.items() if value.dtype == FLOAT]
    changed = {type_at(input_types, index) for index in inputs}
    outputs = [value for index, value in enumerate(node.outputs) if type_at(output_types, index) in changed]
    return inputs, [value for value in outputs if value.name]


@cache
def _half_type_names(op: str, opset: int) -> tuple[tuple[str | None, ...], tuple[str | None, ...]]:
    """For each formal input and output, its type variable if that admits FP16."""
    schema = onnx.defs.get_schema(op, opset)
    admit = {c.type_param_str for c in schema.type_constraints if "tensor(float16)" in c.allowed_type_strs}
    inputs, outputs = (
        tuple(formal.type_str if formal.type_str in admit else None for formal in formals)
        for formals in (schema.inputs, schema.outputs)
    )
    return inputs, outputs
