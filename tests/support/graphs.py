"""Normalising tiny graphs, and proving the result with a real build."""

import onnx
import onnx_ir as ir

from calibrant.spec.build import BuilderOptions
from calibrant_workers.engines.builder import build_engine
from calibrant_workers.engines.library import Library
from calibrant_workers.graph.normalize import normalize
from tests.support.models import write_model


def normalized(model, **options):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    result = ir.to_proto(normalize(ir.from_proto(copy), **options))
    onnx.checker.check_model(result, full_check=True)
    return result


def op_types(model):
    return [node.op_type for node in model.graph.node]


def interface(model):
    """The NumPy type of each input and output, by name."""
    return {
        value.name: onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).name
        for value in (*model.graph.input, *model.graph.output)
    }


def builds(model, tmp_path):
    path = write_model(model, tmp_path / "built.onnx")
    return build_engine(Library("tensorrt-rtx"), path, 86, [], BuilderOptions()).plan[:4].tobytes() == b"vtrt"
