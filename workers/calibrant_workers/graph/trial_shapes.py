"""Trying a profile's shapes on the whole graph, by shape inference alone."""

import math

import numpy as np
import onnx
import onnx_ir as ir

from calibrant.errors import CalibrantError
from calibrant.spec.shapes import Profile
from calibrant_workers.graph.editing import Editor
from calibrant_workers.graph.files import outline
from calibrant_workers.graph.rewrites.constants import fold_constants
from calibrant_workers.graph.runtime import first_line
from calibrant_workers.graph.tensors import is_op

# Each round follows shapes through one more step that computes a shape from a shape.
_ROUNDS = 2


def try_profiles(model: ir.Model, profiles: list[Profile], shape_inputs: set[str]) -> None:
    """Refuse a shape that the inputs allow but some node does not, such as a text past the last position."""
    tried = []
    for number, profile in enumerate(profiles, 1):
        for bound in ("min", "max", "opt"):
            shapes = {name: getattr(r, bound) for name, r in profile.items() if name not in shape_inputs}
            if shapes in tried or not all(map(all, shapes.values())):
                continue
            tried.append(shapes)
            if fault := find_fault(model, shapes):
                cause = f"the model cannot take {bound} {show_shapes(shapes)}: {fault}"
                raise CalibrantError("invalid_profile", f"profile {number}: {cause}")


def find_fault(model: ir.Model, shapes: dict[str, list[int]]) -> str | None:
    fault = _fault(proto := outline(model), shapes)
    # A fault that inference finds whatever the shapes are is its own.
    return fault if fault and not _fault(proto, {}) else None


def show_shapes(shapes: dict[str, list[int]]) -> str:
    return ", ".join(f"{name}:{'x'.join(map(str, sizes))}" for name, sizes in shapes.items())


def _fault(proto: onnx.ModelProto, shapes: dict[str, list[int]]) -> str | None:
    model = ir.serde.deserialize_model(proto)
    for value in model.graph.inputs:
        if value.name in shapes:
            value.shape = ir.Shape(shapes[value.name])
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.shape = None
    for remaining in reversed(range(_ROUNDS)):
        try:
            # Following values takes every tensor for a vector, so its faults, as on adding a row to a
            # column, are not the model's. Only the shapes that it finds are held to strictly.
            proto = onnx.shape_inference.infer_shapes(ir.to_proto(model), data_prop=True)
            proto = onnx.shape_inference.infer_shapes(proto, strict_mode=True)
        except onnx.shape_inference.InferenceError as error:
            return first_line(error)
        model = ir.serde.deserialize_model(proto)
        if fault := next(filter(None, map(_impossible_result, model.graph)), None):
            return fault
        if not remaining or not _fold_known_shapes(model):
            break
    return None


def _impossible_result(node: ir.Node) -> str | None:
    source, result = _sizes(node.inputs[0] if node.inputs else None), _sizes(node.outputs[0])
    if not source or not result:
        return None
    is_too_small = min(result) <= 0 and ("Conv" in node.op_type or "Pool" in node.op_type)
    loses_values = node.op_type == "Reshape" and math.prod(source) != math.prod(result)
    if is_too_small or loses_values:
        return f'node "{node.name}" ({node.op_type}) would turn {source} into {result}'
    return None


def _fold_known_shapes(model: ir.Model) -> bool:
    editor, found = Editor(model), False
    for node in model.graph:
        if is_op(node, "Shape") and (sizes := _sizes(node.inputs[0])):
            part = sizes[node.attributes.get_int("start", 0) : node.attributes.get_int("end", len(sizes))]
            if not node.outputs[0].is_graph_output():
                node.outputs[0].replace_all_uses_with(editor.constant("shape", np.array(part, np.int64)))
                found = True
    fold_constants(model)
    return found


def _sizes(value: ir.Value | None) -> list[int] | None:
    shape = None if value is None else value.shape
    return list(shape.numpy()) if shape is not None and shape.is_static() else None
