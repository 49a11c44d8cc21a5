"""Which inputs hold tokens, and what the model's table of positions allows them."""

from bisect import bisect_left
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass

from calibrant_workers.graph.files import save_to_run
from calibrant_workers.graph.runtime import RuntimeRefusalError, load_once
from calibrant_workers.graph.tensors import is_foreign, is_op, sources_of, with_inner
from calibrant_workers.signature import TensorSpec, Tokens

USUAL_LENGTH = 512  # For a model with no limit. INT8 attention is fused up to here.
ROBERTA_PAD = 1  # Its family counts positions from the next number.
_MOST_POSITIONS = 8192 + ROBERTA_PAD + 1
# By a part of an input's name. Any other takes the ids.
_ROLES = {"mask": "attention_mask", "type": "type_ids", "segment": "type_ids", "position": "positions"}
_FILLERS = {"attention_mask": 1, "type_ids": 0, "ids": 2}  # An id that is seldom the padding's.
_LAYERS = ("Attention", "Conv", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN")
_CARRIERS = ("Cast", "Expand", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def role_of(name: str) -> str:
    return next((role for part, role in _ROLES.items() if part in name.lower()), "ids")


def with_tokens(model: ir.Model, inputs: list[TensorSpec], scratch: Path) -> list[TensorSpec]:
    lookups = [node for node in model.graph if is_op(node, "Gather") and _reads_table(node)]
    indices = {value.name for value in sources_of(node.inputs[1] for node in lookups)}
    texts = [
        tensor
        for tensor in inputs
        if tensor.name in indices and tensor.dtype in ("int32", "int64") and len(tensor.shape or ()) <= 2
    ]
    is_open = any(tensor.length_axes for tensor in texts)
    tokens = Tokens(
        positions=_positions(model, inputs, scratch) if is_open else None,
        skips_padding=any(map(_skips_padding, lookups)),
    )
    return [tensor.replace(tokens=tokens) if tensor in texts else tensor for tensor in inputs]


def _reads_table(node: ir.Node) -> bool:
    table = node.inputs[0]
    if table is not None and is_op(source := table.producer(), "Cast", "DequantizeLinear") and source:
        table = source.inputs[0]
    return table is not None and table.const_value is not None and len(table.const_value.shape) > 1


def _skips_padding(lookup: ir.Node) -> bool:
    """Such a table has two rows more than a round number, or the padding's row was never trained."""
    table, index = lookup.inputs
    while index is not None and is_op(source := index.producer(), *_CARRIERS) and source:
        index = source.inputs[0]
    if index is None or not index.is_graph_input() or role_of(index.name or "") != "positions":
        return False
    if table is None or table.const_value is None:
        return False
    rows = table.const_value.numpy()
    return len(rows) > ROBERTA_PAD and (len(rows) % 32 == ROBERTA_PAD + 1 or not rows[ROBERTA_PAD].any())


def _positions(model: ir.Model, inputs: list[TensorSpec], scratch: Path) -> int | None:
    """Found by trial, since exporters spell the look-up in many ways. None where no limit shows."""
    save_to_run(_embeddings(model), path := scratch / "embeddings.onnx")
    try:
        session = load_once(path)
    except RuntimeRefusalError:
        return None

    def fails(length: int) -> bool:
        try:
            session.run(None, {tensor.name: _filled(tensor, length) for tensor in inputs})
        except Exception:  # ONNX Runtime's errors share no base class.
            return True
        return False

    if fails(2) or not fails(_MOST_POSITIONS + 1):
        return None
    return bisect_left(range(_MOST_POSITIONS + 1), True, lo=2, key=fails) - 1


def _embeddings(model: ir.Model) -> ir.Model:
    """What lies between the tables and the first layers, which is quick to run at any length."""
    front = model.clone()
    later: set[ir.Value | None] = set()
    embedded: dict[ir.Value | None, None] = {}
    for node in front.graph:
        reads = {value for each in with_inner(node) for value in each.inputs}
        if is_op(node, *_LAYERS) or is_foreign(node) or not later.isdisjoint(reads - {None}):
            later.update(node.outputs)
        elif (is_op(node, "Gather", "Slice") and _reads_table(node)) or reads & embedded.keys():
            embedded |= dict.fromkeys(value for value in node.outputs if value.name)
    front.graph.outputs.clear()
    front.graph.outputs.extend(
        value
        for value in embedded
        if value is not None and not any(user.outputs[0] in embedded for user in value.consumers())
    )
    RemoveUnusedNodesPass()(front)
    return front


def _filled(tensor: TensorSpec, length: int) -> NDArray[Any]:
    is_text = len(tensor.shape or ()) <= 2
    shape = [
        size if isinstance(size, int) else length if is_text and axis in tensor.length_axes else 1
        for axis, size in enumerate(tensor.shape or ())
    ]
    if (role := role_of(tensor.name)) == "positions":
        return np.resize(np.arange(length, dtype=tensor.dtype), shape)
    return np.full(shape, _FILLERS[role], tensor.dtype)
