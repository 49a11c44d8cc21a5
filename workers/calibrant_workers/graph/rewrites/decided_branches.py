"""Replace an `If` by the branch that constants and fixed sizes decide on, at any depth.

A size that only the profiles fix, and that decides an `If`, is written into the input's shape, so that the
graph and its engines refuse any other. An input's values never decide, since an engine takes any.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from calibrant.spec.shapes import Profile
from calibrant_workers.graph.branches import conditionals, inline_branch, name_values_apart
from calibrant_workers.graph.editing import Editor
from calibrant_workers.graph.files import outline
from calibrant_workers.graph.rewrites.constants import fold_constants
from calibrant_workers.graph.rewrites.shapes import infer_shapes
from calibrant_workers.graph.tensors import all_values, is_op

Axes = tuple[tuple[str, int], ...]  # Of one name, so of one size: an input and an index for each.
_PINNED = "pinned_axes"


def fold_branches(model: ir.Model, profiles: Sequence[Profile] = ()) -> None:
    if not conditionals(model):
        return
    name_values_apart(model)
    sizes = _fixed_sizes(model, profiles)
    decided = _decide(model, sizes)
    for axes in list(sizes):
        fewer = {other: size for other, size in sizes.items() if other != axes}
        if not decided or _decide(model, fewer) == decided:
            sizes = fewer
    _pin(model, sizes)
    model.meta[_PINNED] = sorted({name for axes in sizes for name, _ in axes})
    for name, side in decided.items():
        node = next(each for each in conditionals(model) if each.name == name)
        inline_branch(model, Editor(model), node, side)


def pinned_inputs(model: ir.Model) -> list[str]:
    """Name the inputs that have given up a dynamic axis."""
    return list(model.meta.get(_PINNED, ()))


def _fixed_sizes(model: ir.Model, profiles: Sequence[Profile]) -> dict[Axes, int]:
    alike: dict[object, list[tuple[str, int]]] = {}
    ranks = {value.name: len(value.shape or ()) for value in model.graph.inputs}
    for value in model.graph.inputs:
        for index, size in enumerate(value.shape or ()):
            if not isinstance(size, int):
                alike.setdefault(size.value or (value, index), []).append((value.name or "", index))

    def bounds(profile: Profile, axes: list[tuple[str, int]]) -> set[int | None]:
        given = [(profile[n], i) for n, i in axes if n in profile and len(profile[n].min) == ranks[n]]
        return {end[index] for each, index in given for end in (each.min, each.max)} or {None}

    found = {tuple(axes): {s for each in profiles for s in bounds(each, axes)} for axes in alike.values()}
    return {axes: each for axes, seen in found.items() if len(seen) == 1 for each in seen if each is not None}


def _pin(model: ir.Model, sizes: Mapping[Axes, int]) -> None:
    by_axis = {axis: size for axes, size in sizes.items() for axis in axes}
    for value in model.graph.inputs:
        if value.shape is not None:
            name = value.name or ""
            value.shape = ir.Shape([by_axis.get((name, i), size) for i, size in enumerate(value.shape)])


def _decide(model: ir.Model, sizes: Mapping[Axes, int]) -> dict[str | None, bool]:
    """By node name, outer ones first. On a copy, where one decision may show the sizes for the next."""
    twin = ir.serde.deserialize_model(outline(model))
    _pin(twin, sizes)
    for value in all_values(twin):  # What a branch or a loop's body declares may hold for one run only.
        if value not in twin.graph.inputs and value.const_value is None:
            value.shape = None
    decided: dict[str | None, bool] = {}
    while conditionals(twin):
        infer_shapes(twin)
        editor = Editor(twin)
        found = _fix_sizes(twin, editor)
        fold_constants(twin)
        while known := next(filter(None, map(_known_side, conditionals(twin))), None):
            node, decided[known[0].name] = known
            inline_branch(twin, editor, node, known[1])
            found = True
        if not found:
            break
    return decided


def _known_side(node: ir.Node) -> tuple[ir.Node, bool] | None:
    tensor = node.inputs[0].const_value if node.inputs[0] else None
    return (node, bool(tensor.numpy().item())) if tensor is not None and tensor.size == 1 else None


def _fix_sizes(model: ir.Model, editor: Editor) -> bool:
    found = False
    for node in list(model.graph.all_nodes()):
        if (
            node.outputs
            and node.outputs[0].uses()
            and (sizes := _sizes(node)) is not None
            and (sizes >= 0).all()
        ):
            node.outputs[0].replace_all_uses_with(editor.constant("sizes", sizes))
            found = True
    return found


def _sizes(node: ir.Node | None) -> np.ndarray | None:
    """What a node reads from a shape, with -1 for each size that varies."""
    if node is None or not is_op(node, "Shape", "Size", "Gather", "Slice") or not (source := node.inputs[0]):
        return None
    if node.op_type in ("Shape", "Size"):
        if source.shape is None:
            return None
        sizes = np.array([size if isinstance(size, int) else -1 for size in source.shape], np.int64)
        if node.op_type == "Size":
            return np.array(sizes.prod() if (sizes >= 0).all() else -1, np.int64)
        return sizes[node.attributes.get_int("start", 0) : node.attributes.get_int("end", len(sizes))]
    operands = [each.const_value.numpy() for each in node.inputs[1:] if each and each.const_value is not None]
    if (
        len(operands) < len(node.inputs) - 1
        or (whole := _sizes(source.producer())) is None
        or whole.ndim != 1
    ):
        return None
    if node.op_type == "Gather":
        is_inside = ((-len(whole) <= operands[0]) & (operands[0] < len(whole))).all()
        return np.asarray(whole[operands[0]]) if is_inside else None
    is_forwards = all((steps == 1).all() for steps in operands[3:])
    return whole[operands[0].item() : operands[1].item()] if is_forwards else None
