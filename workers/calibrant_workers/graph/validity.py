"""Faults that make a file no model at all, found before anything is rewritten."""

import onnx_ir as ir

from calibrant.errors import CalibrantError
from calibrant_workers.graph.files import outline
from calibrant_workers.graph.runtime import RuntimeRefusalError, load_once


def check_structure(model: ir.Model) -> None:
    """Put the nodes in order, and refuse a graph with a loose end or a cycle."""
    for node in model.graph.all_nodes():
        for value in node.inputs:
            if value is not None and _is_undefined(value):
                raise _invalid(
                    f'node "{node.name or node.op_type}" reads "{value.name}", which nothing produces'
                )
    for value in model.graph.outputs:
        if _is_undefined(value):
            raise _invalid(f'nothing produces its output "{value.name}"')
    try:
        model.graph.sort()
    except ValueError as error:
        raise _invalid("its nodes form a cycle") from error


def check_loads(model: ir.Model) -> None:
    """Refuse a model that ONNX Runtime will not load, without reading its weights."""
    try:
        load_once(outline(model).SerializeToString())
    except RuntimeRefusalError as error:
        raise CalibrantError("invalid_model", f"ONNX Runtime cannot load the model: {error}") from error


def _is_undefined(value: ir.Value) -> bool:
    return value.producer() is None and not value.is_graph_input() and not value.is_initializer()


def _invalid(cause: str) -> CalibrantError:
    return CalibrantError("invalid_model", f"the model is broken: {cause}; export it again")
