"""Convert a model to an opset that has per-channel Q/DQ and FP16 scales, and that TensorRT reads."""

from collections import Counter
from contextlib import suppress

import onnx
import onnx.version_converter
import onnx_ir as ir

from calibrant.errors import CalibrantError
from calibrant_workers.graph.files import outline
from calibrant_workers.graph.rewrites.old_resize import respell_tensorflow_resize, restore_opset_10_resize
from calibrant_workers.graph.runtime import first_line
from calibrant_workers.graph.tensors import is_foreign, is_op

MIN_OPSET = 19
# The newest that TensorRT 10.4 reads, and the newest that later releases do.
_LOWER_TO = (20, 24)
_SUCCESSORS = {"Upsample": "Resize", "Scatter": "ScatterElements"}
_FOREIGN = "calibrant.foreign"


class _UnconvertibleError(Exception):
    """ONNX's converter gave up."""


def convert_opset(model: ir.Model) -> None:
    source, nodes = opset_of(model), _outline_of_nodes(model)
    if source < MIN_OPSET:
        respell_tensorflow_resize(model)
        try:
            _convert(model, MIN_OPSET)
        except _UnconvertibleError as error:
            raise CalibrantError(
                "opset_conversion",
                f"the model cannot be converted from opset {source} to {MIN_OPSET}: {error}; "
                "export it again at opset 17 or later",
            ) from error
        if source < 11:
            restore_opset_10_resize(model)
    for target in _LOWER_TO:
        if opset_of(model) > target:
            with suppress(_UnconvertibleError):  # It uses something newer, which the builder may still know.
                _convert(model, target)
    model.opset_imports.setdefault("", MIN_OPSET)
    opsets = [onnx.helper.make_opsetid("", min(opset_of(model), onnx.defs.onnx_opset_version()))]
    model.ir_version = onnx.helper.find_min_ir_version_for(opsets)
    relabelled = 13 <= source <= opset_of(model) and nodes == _outline_of_nodes(model)
    model.meta["converted"] = not relabelled


def mark_converted(model: ir.Model) -> None:
    model.meta["converted"] = True


def was_converted(model: ir.Model) -> bool:
    """Whether conversion could have changed a result, as against only the number of the opset."""
    return bool(model.meta.get("converted"))


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", MIN_OPSET)


def _outline_of_nodes(model: ir.Model) -> Counter[tuple[object, ...]]:
    return Counter(
        (node.op_type, len(node.inputs), *sorted(node.attributes)) for node in model.graph.all_nodes()
    )


def _convert(model: ir.Model, opset: int) -> None:
    # The converter stops at a plugin's node unless that has a domain of its own.
    foreign = [node for node in model.graph.all_nodes() if not node.domain and is_foreign(node)]
    for node in foreign:
        node.domain = _FOREIGN
    proto = outline(model)
    proto.opset_import.add(domain=_FOREIGN, version=1)
    for node in foreign:
        node.domain = ""
    try:
        proto = onnx.version_converter.convert_version(proto, opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise _UnconvertibleError(first_line(error)) from error
    converted = ir.serde.deserialize_model(proto).graph
    for node in converted.all_nodes():
        if node.domain == _FOREIGN:
            node.domain = ""
    del converted.opset_imports[_FOREIGN]
    for value in list(converted.inputs):
        if (weight := model.graph.initializers.get(value.name or "")) is not None:
            converted.inputs.remove(value)
            value.const_value = weight.const_value
            converted.register_initializer(value)
    _restore_names(model.graph, converted)
    model.graph = converted


def _restore_names(original: ir.Graph, converted: ir.Graph) -> None:
    """The converter puts a nameless node in the place of a retired operator, and renames its output."""
    for retired, successor in _SUCCESSORS.items():
        before = (node for node in original.all_nodes() if is_op(node, retired))
        after = (node for node in converted.all_nodes() if is_op(node, successor) and not node.name)
        for old, new in zip(before, after, strict=False):
            new.name, new.outputs[0].name = old.name, old.outputs[0].name
