"""A graph's inputs and outputs, as the rest of a job sees them."""

import onnx_ir as ir

from calibrant.errors import CalibrantError
from calibrant_workers.graph.tensors import is_op
from calibrant_workers.signature import TensorSpec

# The operands whose values TensorRT needs before it can lay out memory.
_SHAPE_OPERANDS = {
    "CenterCropPad": (1,),
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (3,),
    "Slice": (1, 2, 4),
    "Split": (1,),
    "Tile": (1,),
    "TopK": (1,),
}
_READ_ONLY_SHAPES = ("Shape", "Size", "NonZero", "NonMaxSuppression")
_MAX_SHAPE_VALUES = 64


def input_specs(model: ir.Model) -> list[TensorSpec]:
    shaping = _shaping_values(model)
    return [
        _spec(value, "input", value in shaping and _could_be_shape(value)) for value in model.graph.inputs
    ]


def output_specs(model: ir.Model) -> list[TensorSpec]:
    return [_spec(value, "output", False) for value in model.graph.outputs]


def _spec(value: ir.Value, role: str, is_shape: bool) -> TensorSpec:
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
    return TensorSpec(
        name=value.name or "", dtype=value.type.dtype.numpy().name, shape=shape, is_shape=is_shape
    )


def _shaping_values(model: ir.Model) -> set[ir.Value]:
    """Return every tensor whose values go into the shape of another."""
    pending = [
        node.inputs[index]
        for node in model.graph.all_nodes()
        for index in _SHAPE_OPERANDS.get(node.op_type, ())
        if index < len(node.inputs)
    ]
    found: set[ir.Value] = set()
    while pending:
        value = pending.pop()
        if value is not None and value not in found:
            found.add(value)
            if (node := value.producer()) is not None and not is_op(node, *_READ_ONLY_SHAPES):
                pending.extend(node.inputs)
    return found


def _could_be_shape(value: ir.Value) -> bool:
    if value.dtype not in (ir.DataType.INT32, ir.DataType.INT64) or value.shape is None:
        return False
    return len(value.shape) <= 1 and value.shape.is_static() and sum(value.shape.numpy()) <= _MAX_SHAPE_VALUES
