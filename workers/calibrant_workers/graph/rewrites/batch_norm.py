"""Fold a BatchNormalization into the Conv before it, so that the weights quantized are those that run.

A frozen BatchNorm, exported as a Mul and an Add by a constant for each channel or for all, folds likewise.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calibrant_workers.graph.editing import Editor, replace_node
from calibrant_workers.graph.tensors import is_op, only_consumer
from calibrant_workers.graph.validity import broken_model

Affine = tuple[NDArray[Any], NDArray[Any]]


def fold_batch_norm(model: ir.Model) -> None:
    editor = Editor(model)
    for node in model.graph:
        if is_op(node, "Conv") and _are_constant(node.inputs[1:]):
            while _fold_next(node, editor):
                pass


def _fold_next(conv: ir.Node, editor: Editor) -> bool:
    weight = conv.inputs[1]
    assert weight is not None
    assert weight.const_value is not None
    tensor = weight.const_value
    channels, *others = tensor.shape.numpy()
    follower = only_consumer(conv.outputs[0])
    affine = None if follower is None else _affine(follower, conv.outputs[0], channels, len(tensor.shape))
    if follower is None or affine is None or tensor.dtype != ir.DataType.FLOAT:
        return False
    scale, shift = affine
    bias = _per_channel(conv.inputs[2], channels) if len(conv.inputs) > 2 and conv.inputs[2] else 0.0
    if not (np.isfinite(scale).all() and np.isfinite(shift).all()):
        return False
    factors = scale.astype(np.float32).reshape(channels, *[1] * len(others))
    scaled = ir.LazyTensor(
        lambda: ir.Tensor(tensor.numpy() * factors), tensor.dtype, ir.Shape(tensor.shape.numpy())
    )
    conv.resize_inputs(3)
    if (scale != 1).any():
        conv.replace_input_with(1, editor.constant(f"{weight.name}_folded", scaled))
    conv.replace_input_with(
        2, editor.constant(f"{conv.name}_bias", (bias * scale + shift).astype(np.float32))
    )
    replace_node(follower, conv.outputs[0])
    return True


def _affine(node: ir.Node, source: ir.Value, channels: int, rank: int) -> Affine | None:
    """Return the scale and shift that a node applies to each channel of `source`, if that is all it does."""
    operands = [value for value in node.inputs if value is not source]
    if not operands or not _are_constant(operands):
        return None
    if is_op(node, "BatchNormalization") and len(node.outputs) == 1 and node.inputs[0] is source:
        gamma, beta, mean, variance = (_per_channel(value, channels) for value in operands)
        with np.errstate(all="ignore"):
            scale = gamma / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
            return scale, beta - mean * scale
    if is_op(node, "Mul", "Add"):
        values = _values(operands[0])
        shape = (1,) * (rank - values.ndim) + values.shape
        if shape in ((1, channels) + (1,) * (rank - 2), (1,) * rank):
            values = np.broadcast_to(values.ravel(), channels)
            return (values, np.zeros(channels)) if node.op_type == "Mul" else (np.ones(channels), values)
    return None


def _are_constant(values: Any) -> bool:
    return all(value is None or value.const_value is not None for value in values)


def _per_channel(value: ir.Value | None, channels: int) -> NDArray[np.float64]:
    """ONNX Runtime would find the fault only once it runs the node."""
    assert value is not None
    values = _values(value)
    if values.shape != (channels,):
        raise broken_model(
            f'weight "{value.name}" is {list(values.shape)}, but its layer has {channels} channels'
        )
    return values


def _values(value: ir.Value | None) -> NDArray[np.float64]:
    assert value is not None
    assert value.const_value is not None
    return value.const_value.numpy().astype(np.float64)
