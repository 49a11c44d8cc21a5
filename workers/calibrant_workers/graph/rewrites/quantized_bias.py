"""Turn an int32 bias behind a DequantizeLinear, which TensorRT refuses, into the floats it stands for."""

import numpy as np
import onnx_ir as ir

from calibrant_workers.graph.editing import Editor
from calibrant_workers.graph.tensors import is_op


def dequantize_biases(model: ir.Model) -> None:
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        if not is_op(node, "DequantizeLinear") or node.outputs[0].is_graph_output():
            continue
        tensors = [value.const_value for value in node.inputs if value is not None]
        if tensors[0] is None or tensors[0].dtype != ir.DataType.INT32 or None in tensors:
            continue
        bias, scale, *zero = (tensor.numpy() for tensor in tensors if tensor is not None)
        if bias.ndim <= 1 or scale.size == 1:
            values = ((bias - sum(zero)).astype(np.float32) * scale).astype(scale.dtype).reshape(bias.shape)
            node.outputs[0].replace_all_uses_with(editor.constant(f"{node.outputs[0].name}_float", values))
