"""Give a float input an 8-bit type under the same name, and do `byte * scale + offset` in the graph."""

import difflib
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from calibrant.errors import CalibrantError
from calibrant.spec.data import CompactInput
from calibrant_workers.graph.editing import Editor
from calibrant_workers.graph.tensors import FLOAT_TYPES
from calibrant_workers.signature import per_channel


def compact_inputs(model: ir.Model, wanted: Mapping[str, CompactInput]) -> dict[str, str]:
    """Return, by input, the name of the tensor that now holds its floats."""
    editor, graph, floats = Editor(model), model.graph, {}
    inputs = {value.name or "": value for value in graph.inputs if not value.is_initializer()}
    for name, compact in wanted.items():
        if name not in inputs:
            known = ", ".join(f'"{other}"' for other in difflib.get_close_matches(name, inputs, 8, 0))
            raise CalibrantError("invalid_input", f'`inputs` names "{name}", but the model has {known}')
        value = inputs[name]
        if value.dtype not in FLOAT_TYPES or value.is_graph_output():
            cause = "also an output" if value.is_graph_output() else f"{value.dtype}, not a float"
            raise CalibrantError("invalid_input", f'input "{name}" is {cause}; remove it from `inputs`')
        shape = None if value.shape is None else [s if isinstance(s, int) else None for s in value.shape]
        scale, offset = per_channel(name, compact, shape)
        steps = [editor.node(name, "Cast", [None], to=ir.DataType.FLOAT)]
        if (scale != 1).any():
            steps.append(editor.node(name, "Mul", [steps[-1].outputs[0], scale]))
        if offset.any():
            steps.append(editor.node(name, "Add", [steps[-1].outputs[0], offset]))
        if value.dtype != ir.DataType.FLOAT:
            steps.append(editor.node(name, "Cast", [steps[-1].outputs[0]], to=value.dtype))
        graph[0].prepend(steps)
        value.replace_all_uses_with(steps[-1].outputs[0])
        steps[0].replace_input_with(0, value)
        value.type = ir.TensorType(ir.DataType.from_numpy(np.dtype(compact.dtype)))
        floats[name] = steps[-1].outputs[0].name or ""
    return floats
