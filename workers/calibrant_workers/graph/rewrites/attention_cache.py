"""Take the cache out of an Attention, of which TensorRT reads only one output, and join it by Concat."""

from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from calibrant_workers.graph.editing import Editor
from calibrant_workers.graph.tensors import is_op

_TIME = 2  # The axis, in [batch, heads, time, width].


def join_attention_caches(model: ir.Model) -> None:
    """Needs inferred shapes. One that also gives its scores stays."""
    editor = Editor(model)
    for node in [node for node in model.graph.all_nodes() if is_op(node, "Attention")]:
        query = node.inputs[0]
        has_cache = any(node.inputs[4:6]) or len(node.outputs) > 1
        if has_cache and query and query.shape and not any(map(_is_read, node.outputs[3:])):
            _rewrite(editor, node, is_flat=len(query.shape) == 3)


def _is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def _rewrite(editor: Editor, node: ir.Node, *, is_flat: bool) -> None:
    before, attributes = (
        partial(editor.before, node),
        {key: each.value for key, each in node.attributes.items()},
    )
    query, key, value, mask, past_key, past_value, *others = [*node.inputs, *[None] * 3][:7]
    heads, kv_heads = attributes.pop("q_num_heads", 0), attributes.pop("kv_num_heads", 0)
    if is_flat:
        query, key, value = map(
            partial(by_head, editor, node), (query, key, value), (heads, kv_heads, kv_heads)
        )
    present = [
        before("Concat", past, own, axis=_TIME) if past else before("Identity", own)
        for past, own in ((past_key, key), (past_value, value))
    ]
    if past_key and attributes.pop("is_causal", 0):
        mask = causal_mask(editor, node, query, past_key, present[0])
    operands = [query, *present, mask, None, None, *others]
    while operands[-1] is None:
        operands.pop()
    result = before("Attention", *operands, **attributes)
    attention = result.producer()
    if is_flat:
        result = heads_joined(editor, node, result)
    for old, new in zip(node.outputs, [result, *present], strict=False):
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        new.name, new.type, new.shape = old.name or new.name, old.type, old.shape
    assert node.graph is not None
    assert attention is not None
    node.graph.remove(node, safe=True)
    attention.name = node.name


def by_head(editor: Editor, node: ir.Node, flat: Any, heads: int) -> ir.Value:
    parted = editor.before(node, "Reshape", flat, np.array([0, 0, heads, -1]))
    return editor.before(node, "Transpose", parted, perm=[0, 2, 1, 3])


def heads_joined(editor: Editor, node: ir.Node, result: ir.Value) -> ir.Value:
    by_time = editor.before(node, "Transpose", result, perm=[0, 2, 1, 3])
    return editor.before(node, "Reshape", by_time, np.array([0, 0, -1]))


def causal_mask(
    editor: Editor, node: ir.Node, query: Any, past: ir.Value | None, present: ir.Value
) -> ir.Value:
    """`is_causal` counts a query's place from the end of the past, which the new node cannot see."""
    before, one = partial(editor.before, node), np.int64(1)
    queries, start, keys = (
        before("Gather", before("Shape", each), np.int64(_TIME)) if each else np.int64(0)
        for each in (query, past, present)
    )
    rows = before("Unsqueeze", before("Range", start, before("Add", start, queries), one), np.array([1]))
    seen, given = (
        before("LessOrEqual", before("Range", np.int64(0), keys, one), rows),
        [*node.inputs, None][3],
    )
    if given is None:
        return seen
    if (dtype := given.dtype or query.dtype) == ir.DataType.BOOL:
        return before("And", given, seen)
    return before("Where", seen, given, np.array(-np.inf, dtype.numpy()))
