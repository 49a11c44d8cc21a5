"""The part of a model that ONNX Runtime can run, where the rest needs a TensorRT plugin."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, RemoveUnusedOpsetsPass

from calibrant_workers.graph.editing import Editor
from calibrant_workers.graph.tensors import FLOAT_TYPES, is_foreign, with_inner

# ONNX has dropped these, and ONNX Runtime still runs them.
_RETIRED = ("Affine", "Crop", "DynamicSlice", "ImageScaler", "ParametricSoftplus", "Scale", "ScaledTanh")


def beyond_plugins(model: ir.Model) -> list[ir.Node]:
    """The nodes that only a plugin can run, and all that depend on one. The first is such a plugin's."""
    if not any(map(_needs_plugin, model.graph.all_nodes())):
        return []
    nodes: list[ir.Node] = []
    unknown: set[ir.Value | None] = set()
    for node in model.graph:
        if any(_needs_plugin(each) or not unknown.isdisjoint(each.inputs) for each in with_inner(node)):
            nodes.append(node)
            unknown.update(node.outputs)
    return nodes


def cut_at_plugins(model: ir.Model) -> None:
    """Remove those nodes. The floats that they read become outputs, named for the node that read them."""
    if not (nodes := beyond_plugins(model)):
        return
    graph, editor, gone = model.graph, Editor(model), set(nodes)
    outputs = [value for value in graph.outputs if value.producer() not in gone]
    for node in nodes:
        for index, value in enumerate(node.inputs):
            if not value or value.const_value or value.producer() in gone or value.dtype not in FLOAT_TYPES:
                continue
            graph.append(cast := editor.node(node.name or "", "Cast", [value], to=ir.DataType.FLOAT.value))
            outputs.append(output := cast.outputs[0])
            output.name, output.shape = f"{node.name}/input_{index}", value.shape
            output.type = ir.TensorType(ir.DataType.FLOAT)
    graph.outputs.clear()
    graph.outputs.extend(outputs)
    RemoveUnusedNodesPass()(model)
    RemoveUnusedOpsetsPass()(model)


def runnable_part(model: ir.Model) -> ir.Model:
    """A copy."""
    cut_at_plugins(part := model.clone())
    return part


def _needs_plugin(node: ir.Node) -> bool:
    return is_foreign(node) and not is_onnx_runtimes(node) and node.op_type not in _RETIRED


def is_onnx_runtimes(node: ir.Node) -> bool:
    """Whether it is one of ONNX Runtime's own operators, such as its optimiser writes."""
    return node.domain.startswith("com.microsoft") or node.op_type == "SimplifiedLayerNormalization"
