"""A few bytes of ONNX can describe a tensor of any size, which ONNX and its runtime then try to make.

What the graph shows to be too large is refused by name. The system's own limit stops the rest.
"""

import math
import resource
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir
import psutil

from calibrant.errors import CalibrantError
from calibrant_workers.graph.weights import NUMBER_TYPES

_LEAST_BYTES = 1 << 30
_BYTES_PER_FILE_BYTE = 16  # Weights of 4 bits grow eightfold as floats.
_BYTES_PER_NODE = 1 << 15
_MAX_NODES = 1_000_000
_capping = threading.RLock()  # The limit is the whole process's.


def memory_allowance(model: ir.Model, file_bytes: int) -> int:
    """What working on a model may take, given the size of its files."""
    if (nodes := _inlined_nodes(model)) > _MAX_NODES:
        raise CalibrantError(
            "unsupported_model",
            f"the model's functions nest too deep, or come to over {_MAX_NODES:,} nodes; "
            "export repeated steps as a Loop",
        )
    for_nodes = min(nodes, file_bytes // 16) * _BYTES_PER_NODE
    return _LEAST_BYTES + _BYTES_PER_FILE_BYTE * file_bytes + for_nodes


@contextmanager
def memory_cap(more: int) -> Iterator[None]:
    """On Linux, make allocations fail once the process has grown by so many bytes."""
    if sys.platform != "linux":
        yield
        return
    with _capping:
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        cap = psutil.Process().memory_info().data + more
        resource.setrlimit(resource.RLIMIT_DATA, (cap if soft < 0 else min(cap, soft), hard))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


@contextmanager
def refusing_beyond(allowance: int) -> Iterator[None]:
    try:
        with memory_cap(allowance):
            yield
    except MemoryError as error:
        cause = f"working out the model's constants and shapes takes over {allowance / 2**30:,.1f} GiB"
        raise _too_large(cause) from error


def check_constants(model: ir.Model, allowance: int) -> None:
    """Refuse a huge tensor that no input has a part in: every session and every builder would make it."""
    constant: set[ir.Value] = set()
    for node in model.graph.all_nodes():
        if all(value is None or value.const_value is not None or value in constant for value in node.inputs):
            constant.update(node.outputs)
            if (size := known_bytes(node)) > allowance:
                raise _too_large(
                    f'node "{node.name}" ({node.op_type}) makes a constant of {size / 2**30:,.1f} GiB, '
                    f"with the shape {node.outputs[0].shape}"
                )


def known_bytes(node: ir.Node) -> int:
    """Of those of its outputs whose shapes are known."""
    return sum(
        math.prod(value.shape.numpy()) * value.dtype.bitwidth // 8
        for value in node.outputs
        if value.shape is not None and value.shape.is_static() and value.dtype and value.dtype in NUMBER_TYPES
    )


def _inlined_nodes(model: ir.Model) -> int:
    counts: dict[ir.OperatorIdentifier, int] = {}

    def count(node: ir.Node) -> int:
        if (name := node.op_identifier()) in model.functions and name not in counts:
            counts[name] = 1  # For a function that calls itself, which inlining refuses.
            counts[name] += sum(map(count, model.functions[name].all_nodes()))
        return counts.get(name, 1)

    try:
        return sum(map(count, model.graph.all_nodes()))
    except RecursionError:
        return sys.maxsize


def _too_large(cause: str) -> CalibrantError:
    return CalibrantError(
        "unsupported_model",
        f"{cause}, out of all proportion to the model's file; check the sizes that it was exported with",
    )
