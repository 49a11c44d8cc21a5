"""Give a counted Loop the condition that it may leave out, without which TensorRT cannot read its body."""

import numpy as np
import onnx_ir as ir

from calibrant_workers.graph.editing import Editor
from calibrant_workers.graph.tensors import is_op


def complete_loops(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        if is_op(node, "Loop") and len(node.inputs) > 1 and node.inputs[1] is None:
            node.replace_input_with(1, Editor(model).constant(f"{node.name}_condition", np.True_))
