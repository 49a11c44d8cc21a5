"""A graph's inputs and outputs, as the rest of a job sees them."""

from collections.abc import Iterator

import onnx_ir as ir

from calibrant.errors import CalibrantError
from calibrant_workers.graph.outputs import entries_axes, holds_integers, joined_parts, last_node
from calibrant_workers.graph.rows import inputs_with_mixed_rows
from calibrant_workers.graph.tensors import FLOAT_TYPES, is_op, sources_of
from calibrant_workers.signature import OutputSpec, TensorSpec

# The operands whose values TensorRT needs before it can lay out memory.
_SHAPE_OPERANDS = {
    "CenterCropPad": (1,),
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (2, 3),
    "Slice": (1, 2, 4),
    "Split": (1,),
    "Tile": (1,),
    "TopK": (1,),
}
_MAX_SHAPE_VALUES = 64
_SIZE_TYPES = (ir.DataType.INT32, ir.DataType.INT64)
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def input_specs(model: ir.Model) -> list[TensorSpec]:
    shaping, mixed = sources_of(each for _, each in _shape_operands(model)), inputs_with_mixed_rows(model)
    direct = {value for _, inputs in _deciding_inputs(model) for value in inputs}
    return [
        _spec(
            value,
            "input",
            is_shape=(is_shape := value in shaping and value.dtype in _SIZE_TYPES and _is_short(value)),
            mixes_rows=value.name in mixed,
            sizes_batch=value in direct and not is_shape and value.dtype not in FLOAT_TYPES,
        )
        for value in model.graph.inputs
    ]


def float_shape_inputs(model: ir.Model) -> dict[ir.Node, str | None]:
    """By node, the input that would be a shape input if it held integers."""
    return {
        node: value.name
        for node, inputs in _deciding_inputs(model)
        for value in inputs
        if value.dtype in FLOAT_TYPES and all(map(_is_short, inputs))
    }


def output_specs(model: ir.Model) -> list[OutputSpec]:
    axes = entries_axes(model)
    return [
        OutputSpec(
            **dict(_spec(value, "output")),
            last_op=node.op_type if (node := last_node(value)) else "",
            parts=[part.name for part in joined_parts(value)],
            index_parts=[part.name for part in joined_parts(value) if holds_integers(part)],
            entries_axis=axes.get(value),
        )
        for value in model.graph.outputs
    ]


def _spec(value: ir.Value, role: str, **traits: bool) -> TensorSpec:
    if not isinstance(value.type, ir.TensorType) or value.dtype in (
        ir.DataType.STRING,
        ir.DataType.UNDEFINED,
    ):
        raise CalibrantError(
            "unsupported_model",
            f'{role} "{value.name}" is of type {value.type}, but an engine takes and gives only tensors of '
            "numbers; export the model without that step",
        )
    shape = (
        None if value.shape is None else [s if isinstance(s, int) else s.value or None for s in value.shape]
    )
    return TensorSpec(name=value.name or "", dtype=value.type.dtype.numpy().name, shape=shape, **traits)


def _shape_operands(model: ir.Model) -> list[tuple[ir.Node, ir.Value | None]]:
    return [
        (node, node.inputs[index])
        for node in model.graph.all_nodes()
        for index in _SHAPE_OPERANDS.get(node.op_type, ())
        if index < len(node.inputs)
    ]


def _deciding_inputs(model: ir.Model) -> Iterator[tuple[ir.Node, list[ir.Value]]]:
    """For each node, the inputs whose values go into its shape with no layer between."""
    operands = _shape_operands(model)
    if sources_of(each for _, each in operands).isdisjoint(model.graph.inputs):
        return
    for node, operand in operands:
        sources = sources_of([operand])
        if not any(is_op(each.producer(), *_LAYERS) for each in sources):
            yield node, [value for value in model.graph.inputs if value in sources]


def _is_short(value: ir.Value) -> bool:
    shape = value.shape
    return (
        shape is not None
        and len(shape) <= 1
        and shape.is_static()
        and sum(shape.numpy()) <= _MAX_SHAPE_VALUES
    )
