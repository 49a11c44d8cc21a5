"""Spell GridSample's mode so that every TensorRT reads it rightly.

Opset 20 renamed `bilinear` and `bicubic`, and older parsers take a name that they do not know for `nearest`.
"""

import onnx
import onnx_ir as ir

from calibrant_workers.graph.rewrites.opset import opset_of
from calibrant_workers.graph.tensors import is_foreign, is_op

_RENAMED_IN = 20
_NEW_IN_20 = ("AffineGrid", "DFT", "Gelu", "ImageDecoder", "RegexFullMatch", "StringConcat", "StringSplit")


def respell_grid_samples(model: ir.Model) -> None:
    """Needs inferred shapes. A cubic one stays as it is in a model that needs opset 20."""
    nodes = [node for node in model.graph.all_nodes() if is_op(node, "GridSample")]
    for node in nodes:
        if node.attributes.get_string("mode") == "linear":
            del node.attributes["mode"]  # It is the default under either name.
    cubic = [node for node in nodes if node.attributes.get_string("mode") == "cubic"]
    if cubic and opset_of(model) == _RENAMED_IN and all(map(_is_in_opset_19, model.graph.all_nodes())):
        model.opset_imports[""] = _RENAMED_IN - 1
        for node in cubic:
            node.attributes.add(ir.AttrString("mode", "bicubic"))


def _is_in_opset_19(node: ir.Node) -> bool:
    """The other operators that changed in 20 only took on types or, as GridSample did, ranks."""
    if node.domain or is_foreign(node):
        return True
    if node.op_type in _NEW_IN_20:
        return False
    first = node.inputs[0] if node.inputs else None
    if node.op_type == "GridSample":
        return first is not None and first.shape is not None and len(first.shape) == 4
    if first is None or onnx.defs.get_schema(node.op_type, _RENAMED_IN).since_version < _RENAMED_IN:
        return True
    return first.dtype in (ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64)
