"""Write an Attention as its products and its Softmax, each of which can then have a type of its own."""

from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from calibrant_workers.graph.editing import Editor, replace_node
from calibrant_workers.graph.rewrites.attention_cache import by_head, causal_mask, heads_joined
from calibrant_workers.graph.rewrites.shapes import infer_shapes


def spell_out_attention(model: ir.Model, nodes: list[ir.Node]) -> dict[ir.Node, ir.Node]:
    """Return each step's Attention, whose name its Softmax takes. A soft cap or an open width keeps it."""
    editor, steps = Editor(model), dict[ir.Node, ir.Node]()
    for node in nodes:
        is_plain = not (node.outputs[1:] or any(node.inputs[4:]) or node.attributes.get_float("softcap"))
        if is_plain and (sizes := _sizes(node)):
            others = {*model.graph}
            _rewrite(editor, node, *sizes)
            steps |= {each: node for each in model.graph if each not in others}
    if steps:
        infer_shapes(model)
    return steps


def _sizes(node: ir.Node) -> tuple[int, int, int] | None:
    """The heads of the queries and of the keys, and the width of one."""
    query, key = ([*each.shape] if each and each.shape else [None] * 4 for each in node.inputs[:2])
    is_flat = len(query) == 3
    given = [node.attributes.get_int(name) for name in ("q_num_heads", "kv_num_heads")]
    heads, kv_heads = given if is_flat else (query[1], key[1])
    if isinstance(heads, int) and isinstance(kv_heads, int) and isinstance(width := query[-1], int):
        return heads, kv_heads, width // heads if is_flat else width
    return None


def _rewrite(editor: Editor, node: ir.Node, heads: int, kv_heads: int, width: int) -> None:
    before = partial(editor.before, node)
    operands: list[Any] = [*node.inputs, None]
    query, key, value, mask = operands[:4]
    number = query.dtype.numpy().type
    if is_flat := len(query.shape) == 3:
        query, key, value = map(partial(by_head, editor, node), operands, (heads, kv_heads, kv_heads))
    if heads != kv_heads:
        shared = np.arange(kv_heads).repeat(heads // kv_heads)
        key, value = (before("Gather", each, shared, axis=1) for each in (key, value))
    scaled = before("Mul", query, number(node.attributes.get_float("scale", width**-0.5)))
    scores = before("MatMul", scaled, before("Transpose", key, perm=[0, 1, 3, 2]))
    is_boolean = mask is not None and mask.dtype == ir.DataType.BOOL
    if node.attributes.get_int("is_causal"):
        is_boolean, mask = is_boolean or mask is None, causal_mask(editor, node, query, None, key)
    if mask is not None:
        scores = before("Where", mask, scores, number(-np.inf)) if is_boolean else before("Add", scores, mask)
    shares = before("Softmax", scores, axis=-1)
    result = before("MatMul", shares, value)
    if operands[3] is not None:  # A query that sees no key gives zeros, as in ONNX Runtime.
        seen = mask if is_boolean else before("Greater", mask, np.finfo(number).min)
        sees = before("ReduceMax", before("Cast", seen, to=ir.DataType.INT32.value), np.array([-1]))
        result = before("Where", before("Cast", sees, to=ir.DataType.BOOL.value), result, number(0))
    replace_node(node, heads_joined(editor, node, result) if is_flat else result)
    softmax = shares.producer()
    assert softmax is not None
    softmax.name = node.name
