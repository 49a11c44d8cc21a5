"""Faults that make a file no model at all, found before anything is rewritten."""

from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import onnx_ir as ir

from calibrant.errors import CalibrantError
from calibrant_workers.graph.files import outline
from calibrant_workers.graph.runtime import RuntimeRefusalError, first_line, load_once
from calibrant_workers.graph.tensors import is_foreign


def check_structure(model: ir.Model) -> None:
    """Put the nodes in order, and refuse a graph with a loose end or a cycle."""
    for node in model.graph.all_nodes():
        if len(node.inputs) < (least := _least_inputs(node, model)):
            raise _invalid(
                f'node "{node.name}" ({node.op_type}) has {len(node.inputs)} of its {least} inputs'
            )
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


@contextmanager
def blaming_the_model() -> Iterator[None]:
    """Rewrites take a node's operands and attributes to be as ONNX defines them, and fail if they are not."""
    try:
        yield
    except (LookupError, TypeError, ValueError, ir.serde.SerdeError, ir.passes.PassError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise _invalid(f"a node or a weight is malformed ({first_line(cause)})") from error


def check_loads(model: ir.Model, *, must_run: bool) -> None:
    """Refuse a model that ONNX Runtime will not load, without reading its weights.

    One that is only to be built may have operators that ONNX Runtime lacks.
    """
    try:
        load_once(outline(model).SerializeToString())
    except RuntimeRefusalError as error:
        foreign = next(filter(is_foreign, model.graph.all_nodes()), None)
        if not foreign and "Could not find an implementation" not in str(error):
            raise _invalid(str(error)) from error
        if must_run:
            cause = (
                f'it lacks the operator of node "{foreign.name}" ({foreign.op_type})' if foreign else error
            )
            raise CalibrantError(
                "unsupported_model",
                f"ONNX Runtime cannot run the model on data: {cause}; without data it can still be built, "
                "in fp16 or from a calibration cache",
            ) from error


def _least_inputs(node: ir.Node, model: ir.Model) -> int:
    try:
        schema = onnx.defs.get_schema(node.op_type, model.opset_imports[node.domain], node.domain)
    except (KeyError, onnx.defs.SchemaError):
        return 0
    return int(schema.min_input)


def _is_undefined(value: ir.Value) -> bool:
    return value.producer() is None and not value.is_graph_input() and not value.is_initializer()


def _invalid(cause: str) -> CalibrantError:
    return CalibrantError("invalid_model", f"the model is broken: {cause}; export it again")
