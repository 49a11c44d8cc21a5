"""Widen bfloat16, for which ONNX Runtime has few kernels, to the float32 that holds it exactly."""

from functools import partial

import numpy as np
import onnx_ir as ir

from calibrant_workers.graph.tensors import all_values

_BFLOAT16, _FLOAT = ir.DataType.BFLOAT16, ir.DataType.FLOAT
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "precision", "stash_type")


def widen_bfloat16(model: ir.Model) -> None:
    """Inputs and outputs too, since no data could be fed to them."""
    for value in all_values(model):
        if value.const_value is not None and value.const_value.dtype == _BFLOAT16:
            value.const_value = _widened(value.const_value)
        if value.dtype == _BFLOAT16 and isinstance(value.type, ir.TensorType):
            value.type = ir.TensorType(_FLOAT)
    for node in model.graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if name in _TYPE_ATTRIBUTES and attribute.value == _BFLOAT16.value:
                node.attributes.add(ir.AttrInt64(name, _FLOAT.value))
            elif attribute.type == ir.AttributeType.TENSOR and attribute.as_tensor().dtype == _BFLOAT16:
                node.attributes.add(ir.AttrTensor(name, _as_floats(attribute.as_tensor())))


def bfloat16_interface(model: ir.Model) -> list[str]:
    return [
        each.name or "" for each in (*model.graph.inputs, *model.graph.outputs) if each.dtype == _BFLOAT16
    ]


def _widened(tensor: ir.TensorProtocol) -> ir.LazyTensor:
    return ir.LazyTensor(partial(_as_floats, tensor), _FLOAT, ir.Shape(tensor.shape.numpy()))


def _as_floats(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.Tensor(tensor.numpy().astype(np.float32))
