"""Write an Einsum of an activation and a weight as a MatMul, which has an INT8 kernel.

One whose weight shares an axis with both the activation and the result, as one for each head does, stays.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from calibrant_workers.graph.editing import Editor, replace_node
from calibrant_workers.graph.tensors import is_op

Axes = list[str]


def multiply_einsums(model: ir.Model) -> None:
    """Needs inferred shapes, and leaves the weight's rearranging to be folded."""
    editor = Editor(model)
    for node in [node for node in model.graph if is_op(node, "Einsum") and len(node.inputs) == 2]:
        constant = [each is not None and each.const_value is not None for each in node.inputs]
        if sum(constant) == 1 and (axes := _axes(node)):
            _rewrite(editor, node, constant.index(True), axes)


def _axes(node: ir.Node) -> list[Axes] | None:
    """Of both operands and of the result. Those under an ellipsis are named by their place from its end."""
    left, arrow, right = node.attributes.get_string("equation", "").replace(" ", "").partition("->")
    operands, broadcast = [], 0
    for term, value in zip(left.split(","), node.inputs, strict=True):
        if "..." in term and (value is None or value.shape is None):
            return None
        count = len(value.shape or ()) - len(term) + 3 if value and "..." in term else 0
        operands.append(_expanded(term, count))
        broadcast = max(broadcast, count)
    if not arrow:
        right = "..." + "".join(sorted(each for each in left if each.isalpha() and left.count(each) == 1))
    return [*operands, _expanded(right, broadcast)]


def _expanded(term: str, count: int) -> Axes:
    before, ellipsis, after = term.partition("...")
    return [*before, *map(str, range(count if ellipsis else 0, 0, -1)), *after]


def _rewrite(editor: Editor, node: ir.Node, weight_index: int, axes: list[Axes]) -> None:
    source, weight = node.inputs[1 - weight_index], node.inputs[weight_index]
    assert weight is not None
    assert weight.const_value is not None
    of_source, of_weight, of_result = axes[1 - weight_index], axes[weight_index], axes[2]
    summed = [each for each in of_source if each in of_weight]
    rows, columns = ([each for each in of_result if each in own] for own in (of_source, of_weight))
    is_product = all(
        sorted(whole) == sorted(parts) == sorted({*parts})
        for whole, parts in (
            (of_source, rows + summed),
            (of_weight, summed + columns),
            (of_result, rows + columns),
        )
    )
    if not (is_product and summed and columns):
        return
    sizes = dict(zip(of_weight, weight.const_value.shape.numpy(), strict=True))
    if any(sizes[each] == 1 for each in summed):  # It may be broadcast.
        return

    before = partial(editor.before, node)

    def ordered(value: Any, present: Axes, wanted: Axes) -> Any:
        return value if present == wanted else before("Transpose", value, perm=[*map(present.index, wanted)])

    def reshaped(value: Any, kept: int, shape: Sequence[int], *, unless: bool) -> Any:
        return value if unless else before("Reshape", value, np.array([0] * kept + [*shape], np.int64))

    depth, width = (math.prod(sizes[each] for each in own) for own in (summed, columns))
    flat = reshaped(ordered(source, of_source, rows + summed), len(rows), [depth], unless=len(summed) == 1)
    matrix = reshaped(ordered(weight, of_weight, summed + columns), 0, [depth, width], unless=len(sizes) == 2)
    product = before("MatMul", flat, matrix)
    result = reshaped(product, len(rows), [sizes[each] for each in columns], unless=len(columns) == 1)
    replace_node(node, ordered(result, rows + columns, of_result))
    if renamed := product.producer():
        renamed.name = node.name
