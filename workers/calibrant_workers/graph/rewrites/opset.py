"""Convert a model to an opset that has per-channel Q/DQ and FP16 scales."""

import onnx
import onnx.version_converter
import onnx_ir as ir

from calibrant.errors import CalibrantError
from calibrant_workers.graph.files import outline
from calibrant_workers.graph.runtime import first_line

MIN_OPSET = 19


def convert_opset(model: ir.Model) -> None:
    if opset_of(model) < MIN_OPSET:
        try:
            _convert(model, MIN_OPSET)
        except (
            RuntimeError,
            onnx.version_converter.ConvertError,
            onnx.shape_inference.InferenceError,
        ) as error:
            raise CalibrantError(
                "opset_conversion",
                f"the model cannot be converted from opset {opset_of(model)} to {MIN_OPSET}: "
                f"{first_line(error)}; export it again at opset 17 or later",
            ) from error
    model.ir_version = max(
        onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset_of(model))]), 9
    )


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", MIN_OPSET)


def _convert(model: ir.Model, opset: int) -> None:
    converted = ir.serde.deserialize_model(
        onnx.version_converter.convert_version(outline(model), opset)
    ).graph
    for value in list(converted.inputs):
        if (weight := model.graph.initializers.get(value.name or "")) is not None:
            converted.inputs.remove(value)
            value.const_value = weight.const_value
            converted.register_initializer(value)
    model.graph = converted
