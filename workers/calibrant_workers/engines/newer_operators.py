"""Writing operators and attributes from after opset 17 in older ones, or refusing them by node."""

import math

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from calibrant.errors import CalibrantError
from calibrant_workers.graph.editing import replace_node
from calibrant_workers.graph.rewrites.attention_steps import spell_out_attention
from calibrant_workers.graph.rewrites.constants import fold_constants, lift_constants
from calibrant_workers.graph.rewrites.names import name_nodes
from calibrant_workers.graph.rewrites.opset import opset_of
from calibrant_workers.graph.rewrites.shapes import infer_shapes
from calibrant_workers.graph.tensors import is_foreign, is_op
from calibrant_workers.quantization.rewriter import Rewriter, input_of, name_of

OPSET = 17


def lacking(what: str) -> CalibrantError:
    return CalibrantError("build_failed", f"TensorRT 8.6 {what}; build with 10.4 or later")


def refuse(node: ir.Node, what: str) -> CalibrantError:
    return lacking(f'cannot read node "{node.name}" ({node.op_type}), {what}')


def expand_newer_operators(model: ir.Model) -> None:
    """ONNX defines most of them, as Gelu and Attention, by older ones."""
    opset = opset_of(model)
    # ONNX's own Attention is some 70 nodes, and pads its mask in a way that opset 17 cannot.
    spell_out_attention(model, [node for node in model.graph if is_op(node, "Attention")])
    newer = [
        node
        for node in model.graph.all_nodes()
        if not node.domain and not is_foreign(node) and not onnx.defs.has(node.op_type, OPSET)
    ]
    for node in newer:
        schema = onnx.defs.get_schema(node.op_type, opset)
        if schema.has_context_dependent_function:  # type: ignore[attr-defined]
            types = [
                ir.serde.serialize_value(each).type if each else onnx.TypeProto() for each in node.inputs
            ]
            text = schema.get_context_dependent_function(  # type: ignore[attr-defined]
                ir.to_proto(node).SerializeToString(), [each.SerializeToString() for each in types]
            )
            body = onnx.FunctionProto.FromString(text)
        elif schema.has_function:  # type: ignore[attr-defined]
            body = schema.function_body
        else:
            raise refuse(node, f"which is newer than opset {OPSET}")
        del body.output[len(node.outputs) :]  # It lists the optional ones, which nothing in it gives.
        for default in (each.default_value for each in schema.attributes.values()):
            if default.name and default.name not in node.attributes:
                node.attributes.add(ir.serde.deserialize_attribute(default))
        function = ir.serde.deserialize_function(body)
        function.opset_imports[""] = opset
        node.overload = function.overload = name_of(node)
        model.functions[function.identifier()] = function
    if newer:
        InlinePass()(model)
        name_nodes(model)
        lift_constants(model)
        infer_shapes(model)
    for node in list(model.graph.all_nodes()):
        if is_op(node, "CastLike") and (dtype := input_of(node, 1).dtype):
            node.op_type, node.attributes["to"] = "Cast", ir.AttrInt64("to", dtype.value)
            node.resize_inputs(1)
        elif is_op(node, "Size") and (shape := input_of(node, 0).shape) is not None and shape.is_static():
            size = np.array(math.prod(shape.numpy()), np.int64)  # A rank, from which a norm takes its axes.
            replace_node(node, Rewriter(model).constant(f"{node.name}_size", size))
    for _ in range(2):  # A Range is folded only once its ends are, and its length is known.
        fold_constants(model)
        infer_shapes(model)


def drop_newer_attributes(node: ir.Node, opset: int) -> None:
    old, new = (onnx.defs.get_schema(node.op_type, each).attributes for each in (OPSET, opset))
    for name in node.attributes.keys() - old.keys():
        value = node.attributes.pop(name).value
        default = (
            onnx.helper.get_attribute_value(new[name].default_value) if new[name].default_value.name else 1
        )
        if np.any(np.asarray(value) != (default.decode() if isinstance(default, bytes) else default)):
            raise refuse(node, f"since it has {name} = {value}")
