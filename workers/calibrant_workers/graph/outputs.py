"""What a graph shows of its outputs: the parts that each one joins, and whether it lists detections."""

from functools import cache

import onnx_ir as ir

from calibrant_workers.graph.tensors import is_op, with_inner

# They only move the values of their first input.
REARRANGING = (
    *("Cast", "Flatten", "Gather", "GatherElements", "GatherND", "Identity"),
    *("Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"),
)
ELEMENTWISE = ("Add", "Clip", "Div", "Max", "Min", "Mul", "Relu", "Sub", "Where")
_RESIZING = ("Compress", "Expand", "Pad", "Split", "Tile")
_SCATTERS = ("ScatterElements", "ScatterND")
_SELECTING = ("Compress", "NonZero", "Unique")


def last_node(value: ir.Value, through: tuple[str, ...] = REARRANGING) -> ir.Node | None:
    node = value.producer()
    while node is not None and is_op(node, *through) and node.inputs[0] is not None:
        node = node.inputs[0].producer()
    return node


def carried_operands(node: ir.Node | None) -> list[int]:
    """The operands whose values a node only moves, joins, or changes each alone by a constant."""
    if node is None or node.domain:
        return []
    if node.op_type in ELEMENTWISE:
        operands = list(enumerate(node.inputs))[node.op_type == "Where" :]
        varying = [index for index, value in operands if value and value.const_value is None]
        return varying if len(varying) == 1 else []
    if node.op_type == "Concat":
        return list(range(len(node.inputs)))
    return [0, 2] if node.op_type in _SCATTERS else [0] * (node.op_type in (*REARRANGING, *_RESIZING))


def joined_parts(value: ir.Value) -> list[ir.Value]:
    """The tensors that a final Concat or assignment, or several in a row, join into a float output."""

    @cache
    def parts(value: ir.Value) -> tuple[ir.Value, ...]:
        node = value.producer()
        operands = [node.inputs[index] for index in carried_operands(node) if node]
        found = tuple(dict.fromkeys(part for operand in operands if operand for part in parts(operand)))
        return found if len(found) > 1 else (value,)

    found = parts(value) if value.dtype and value.dtype.is_floating_point() else ()
    return list(found) if len(found) > 1 else []


def holds_integers(value: ir.Value) -> bool:
    """Whether it is an integer tensor, or was cast from one."""
    while not (value.dtype and value.dtype.is_integer()):
        node = value.producer()
        if node is None or not is_op(node, *REARRANGING) or node.inputs[0] is None:
            return False
        value = node.inputs[0]
    return value.dtype.itemsize > 1


def entries_axes(model: ir.Model) -> dict[ir.Value, int]:
    """For each output that lists what an NMS, a threshold or a TopK selected, the axis of its entries."""
    selectors: dict[ir.Value | None, frozenset[ir.Node]] = {}
    for node in model.graph:
        own = [inner for inner in with_inner(node) if is_op(inner, "NonMaxSuppression", "TopK", *_SELECTING)]
        operands = [] if is_op(node, "Shape", "Size") else [v for n in with_inner(node) for v in n.inputs]
        selectors |= dict.fromkeys(
            node.outputs, frozenset(own).union(*(selectors.get(v, ()) for v in operands))
        )
    shaped = {value: value.shape for value in model.graph.outputs if selectors.get(value) and value.shape}
    is_batched = any(len(shape) == 3 for shape in shaped.values())
    axes = {}
    for value, shape in shaped.items():
        nodes = selectors[value]
        lengths = {_length(node) for node in nodes if is_batched or not is_op(node, "TopK")} - {None, 1}
        if is_op(last_node(value, ("Cast", "Identity")), "NonZero"):
            axes[value] = 1
        elif any(is_op(node, "NonMaxSuppression") for node in nodes):
            if len(shape) > is_batched and shape[is_batched] != 1:  # Not the count of detections.
                axes[value] = int(is_batched)
        elif fitting := [axis for axis, size in enumerate(shape[:2]) if _size(size) in lengths]:
            axes[value] = fitting[-1]
    return axes


def _length(node: ir.Node) -> int | str | None:
    """The size, or the name of the size, of what a node selects."""
    shape = node.outputs[0].shape
    default = -1 if is_op(node, "TopK", "NonZero") else 0
    return _size(shape[node.attributes.get_int("axis", default)]) if shape else None


def _size(size: int | ir.SymbolicDim) -> int | str | None:
    return size if isinstance(size, int) else size.value
