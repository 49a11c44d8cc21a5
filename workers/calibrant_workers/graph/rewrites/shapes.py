"""Infer every tensor's type and shape afresh, since what a file records is often stale."""

from collections.abc import Mapping

import onnx
import onnx_ir as ir

from calibrant_workers.graph.files import outline
from calibrant_workers.graph.tensors import all_values, is_foreign


def forget_shapes(model: ir.Model) -> None:
    """Drop recorded shapes of inner tensors, and read -1 or "?" as a dynamic axis with no name."""
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if not value.is_graph_output() and not is_foreign(node):
                value.shape = None
    for value in all_values(model):
        if value.shape is not None:
            value.shape = ir.Shape([None if _is_nameless(size) else size for size in value.shape])


def _is_nameless(size: int | ir.SymbolicDim) -> bool:
    return size < 0 if isinstance(size, int) else size.value in ("", "?", "-1", "None")


def declare_ranks(model: ir.Model, ranks: Mapping[str, int]) -> None:
    """TensorRT would take an input of unknown rank for a scalar."""
    unknown = [value for value in model.graph.inputs if value.shape is None and value.name in ranks]
    for value in unknown:
        value.shape = ir.Shape([None] * ranks[value.name or ""])
    if unknown:
        infer_shapes(model)


def forget_axis_names(model: ir.Model, names: set[str]) -> None:
    """Runtimes take axes of one name to be equal, so a name that stands for several sizes has to go."""
    for value in all_values(model):
        if value.shape is not None:
            sizes = [None if not isinstance(s, int) and s.value in names else s for s in value.shape]
            value.shape = ir.Shape(sizes)


def infer_shapes(model: ir.Model) -> None:
    """Fill in what can be inferred. Whether the model is sound is for the runtime to say."""
    try:
        proto = onnx.shape_inference.infer_shapes(outline(model), data_prop=True)
    except onnx.shape_inference.InferenceError:
        return
    inferred = ir.serde.deserialize_model(proto)
    for graph, twin in zip(model.graphs(), inferred.graphs(), strict=True):
        for node, other in zip(graph, twin, strict=True):
            for value, known in zip(node.outputs, other.outputs, strict=False):
                value.type = value.type or known.type
                # A declared output keeps the user's names for its axes.
                if known.shape is not None and (value.shape is None or value not in model.graph.outputs):
                    value.shape = known.shape
