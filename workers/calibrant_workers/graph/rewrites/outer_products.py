"""Write the outer product of positions and frequencies as a Mul.

Such angles have to stay FP32, and TensorRT-RTX has no FP32 matrix product for sm75.
"""

import numpy as np
import onnx_ir as ir

from calibrant_workers.graph.coordinates import coordinate_nodes, outer_product_axes
from calibrant_workers.graph.editing import Editor, replace_node


def multiply_outer_products(model: ir.Model) -> None:
    """Needs inferred shapes."""
    before = Editor(model).before
    for node in coordinate_nodes(model.graph):
        if (added := outer_product_axes(node)) is None:
            continue
        operands = list(node.inputs)
        for index, axes in enumerate(added):
            if axes:
                operands[index] = before(node, "Unsqueeze", operands[index], np.array(axes, np.int64))
            elif node.attributes.get_int(("transA", "transB")[index], 0):
                operands[index] = before(node, "Transpose", operands[index])
        product = before(node, "Mul", *operands[:2])
        replace_node(node, before(node, "Add", product, operands[2]) if any(operands[2:]) else product)
        if renamed := product.producer():
            renamed.name = node.name
