"""Finding the inputs whose first axis is no batch, by following that axis through the graph.

Cutting a picture's height, a recording's time or a graph's nodes into batches would change the results.
"""

import onnx
import onnx_ir as ir

from calibrant_workers.graph.files import outline
from calibrant_workers.graph.tensors import sources_of

_WINDOWED = ("Conv", "ConvTranspose", "AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool")
_RECURRENT = ("GRU", "LSTM", "RNN")
_INDEX_OPERANDS = {"Gather": 1, "GatherElements": 1, "RoiAlign": 2}


def inputs_with_mixed_rows(model: ir.Model) -> set[str]:
    """An axis that shape inference loses sight of is taken to be a batch."""
    proto = outline(model)
    names = {value.name for value in model.graph.inputs}
    axes: dict[str, str] = {}
    for value in proto.graph.input:
        dims = value.type.tensor_type.shape.dim
        if value.name in names and len(dims) > 1 and dims[0].dim_value != 1:
            axes[value.name] = dims[0].dim_param = dims[0].dim_param or f"rows of {value.name}"
    if not axes:
        return set()
    del proto.graph.value_info[:], proto.graph.output[:]
    try:
        graph = ir.serde.deserialize_model(onnx.shape_inference.infer_shapes(proto, data_prop=True)).graph
    except onnx.shape_inference.InferenceError:
        return set()
    given = {value for value in graph.inputs if value.name in names}
    mixed = {axis for node in graph if not node.domain for axis in _mixed_axes(node, given)}
    return {name for name, axis in axes.items() if axis in mixed}


def _mixed_axes(node: ir.Node, given: set[ir.Value]) -> list[str | None]:
    axes = _axis_names(node.inputs[0] if node.inputs else None)
    if node.op_type in _WINDOWED:
        return axes[1:]
    if node.op_type in _RECURRENT:
        return axes[node.attributes.get_int("layout", 0) :][:1]
    if node.op_type == "Gemm":
        return axes[:1] if node.attributes.get_int("transA", 0) else axes[1:]
    if node.op_type == "MatMul":
        return axes[-1:] + _axis_names(node.inputs[1])[-2:-1]
    if node.op_type == "Softmax":
        return axes[node.attributes.get_int("axis", -1) :][:1]
    if node.op_type in _INDEX_OPERANDS and any(axis := axes[node.attributes.get_int("axis", 0) :][:1]):
        # Indices that come with a row for each sample, such as lengths to sort by, are cut along with it.
        indices = sources_of([node.inputs[_INDEX_OPERANDS[node.op_type]]]) & given
        if any(v.dtype and v.dtype.is_integer() and _axis_names(v)[:1] != axis for v in indices):
            return axis
    return []


def _axis_names(value: ir.Value | None) -> list[str | None]:
    shape = () if value is None or value.shape is None else value.shape
    return [None if isinstance(size, int) else size.value for size in shape]
