"""Write out the axes and steps of a Slice, where TensorRT would assume others than ONNX does.

With no axes it takes all of them, and not the first few. With int32 bounds it miscounts the steps.
"""

import numpy as np
import onnx_ir as ir

from calibrant_workers.graph.editing import Editor
from calibrant_workers.graph.tensors import is_op


def complete_slices(model: ir.Model) -> None:
    """Needs inferred shapes."""
    editor = Editor(model)
    for node in [node for node in model.graph.all_nodes() if is_op(node, "Slice")]:
        starts, _, axes, steps = [*node.inputs, None, None][1:5]
        if not (starts and starts.dtype and starts.shape and isinstance(count := starts.shape[0], int)):
            continue
        if axes is None or (steps is None and starts.dtype == ir.DataType.INT32):
            name, dtype = node.name, starts.dtype.numpy()
            node.resize_inputs(5)
            node.replace_input_with(3, axes or editor.constant(f"{name}_axes", np.arange(count, dtype=dtype)))
            node.replace_input_with(4, steps or editor.constant(f"{name}_steps", np.ones(count, dtype)))
