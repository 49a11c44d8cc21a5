"""Keep the meaning of an old Resize, which ONNX's opset converter changes or refuses."""

import onnx_ir as ir

from calibrant_workers.graph.tensors import is_op

_COORDINATES = "coordinate_transformation_mode"


def respell_tensorflow_resize(model: ir.Model) -> None:
    """Before conversion. Flooring (x + 0.5) / scale is rounding it less a half, upwards on a tie."""
    for node in model.graph.all_nodes():
        if (
            is_op(node, "Resize")
            and node.attributes.get_string(_COORDINATES) == "tf_half_pixel_for_nn"
            and node.attributes.get_string("mode", "nearest") == "nearest"
            and node.attributes.get_string("nearest_mode") == "floor"
        ):
            _set(node, "half_pixel", "round_prefer_ceil")


def restore_opset_10_resize(model: ir.Model) -> None:
    """After conversion from opset 10 or earlier, where corners were not shifted by half a pixel."""
    for node in model.graph.all_nodes():
        if is_op(node, "Resize"):
            scales = None if node.inputs[2] is None else node.inputs[2].const_value
            shrinks = scales is not None and scales.numpy().min() < 1
            _set(node, "asymmetric", "ceil" if shrinks else "floor")


def _set(node: ir.Node, coordinates: str, rounding: str) -> None:
    node.attributes.add(ir.AttrString(_COORDINATES, coordinates))
    node.attributes.add(ir.AttrString("nearest_mode", rounding))
