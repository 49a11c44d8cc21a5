"""Give every node a name of its own. A name that is already unique is kept."""

import onnx_ir as ir

from calibrant_workers.graph.editing import Editor


def name_nodes(model: ir.Model) -> None:
    editor = Editor(model)
    seen: set[str | None] = {None, ""}
    for node in model.graph.all_nodes():
        if node.name in seen:
            node.name = editor.unique(node.name or f"{node.op_type}_{node.outputs[0].name}")
        seen.add(node.name)
