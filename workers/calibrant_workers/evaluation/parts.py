"""Telling, for each value of a joined output, which part it came from.

Beside the nodes that join and rearrange the parts, copies of them do the same to the parts' numbers.
"""

from functools import cache

import numpy as np
import onnx_ir as ir

from calibrant_workers.arrays import Array
from calibrant_workers.graph.outputs import ELEMENTWISE, carried_operands, joined_parts
from calibrant_workers.quantization.rewriter import Rewriter, input_of, name_of

_INT = ir.DataType.INT32


def add_part_numbers(rewriter: Rewriter) -> dict[str, str]:
    """Return, for each joined output, the new output that has its parts' numbers, which start at 1."""

    @cache
    def numbers(value: ir.Value, parts: tuple[ir.Value, ...]) -> ir.Value:
        name, node = f"{value.name}_parts", value.producer()
        if value in parts or node is None or node.op_type in ("Cast", *ELEMENTWISE):
            if value in parts or node is None:
                own = rewriter.constant(f"{name}_number", np.int32(parts.index(value) + 1))
            else:
                own = numbers(input_of(node, carried_operands(node)[0]), parts)
            shape = rewriter.add("Shape", [value], f"{name}_shape", ir.DataType.INT64)
            return rewriter.add("Expand", [own, shape], name, _INT)
        operands = list(node.inputs)
        for index in carried_operands(node):
            operands[index] = numbers(input_of(node, index), parts)
        if node.op_type == "Pad":  # What is added belongs to no part.
            operands[2:3] = [None] * len(operands[2:3])
        attributes = {key: each.value for key, each in node.attributes.items() if key != "reduction"}
        copy = rewriter.add(node.op_type, operands, name, _INT, **attributes).producer()
        assert copy is not None
        copy.resize_outputs(len(node.outputs))
        for each in copy.outputs[1:]:
            each.name, each.dtype = rewriter.unique(name), _INT
        return copy.outputs[node.outputs.index(value)]

    outputs = rewriter.graph.outputs
    added = {name_of(each): numbers(each, (*parts,)) for each in outputs if (parts := joined_parts(each))}
    outputs.extend(added.values())
    return {name: name_of(value) for name, value in added.items()}


def collapsed(numbers: Array) -> Array:
    """The smallest array that broadcasts to this one."""
    for axis in range(numbers.ndim):
        if ((first := numbers.take([0], axis)) == numbers).all():
            numbers = first
    return numbers
