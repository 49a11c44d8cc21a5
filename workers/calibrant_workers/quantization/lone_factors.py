"""Keeping classic TensorRT from merging a factor for each channel into the Q that reads its product.

The Q has one zero point, and the builder stops at an assertion when that meets many factors. It leaves a
factor with an offset alone, and runs the two as one layer.
"""

import numpy as np
import onnx_ir as ir

from calibrant_workers.graph.tensors import is_op
from calibrant_workers.quantization.rewriter import Rewriter, constant_of, input_of, is_constant


def offset_lone_factors(model: ir.Model) -> None:
    """Add zeros after each."""
    rewriter = Rewriter(model)
    for reader in [node for node in model.graph.all_nodes() if is_op(node, "QuantizeLinear")]:
        while is_op(node := input_of(reader, 0).producer(), "Cast"):
            assert node is not None
            reader = node
        if node is None or not is_op(node, "Mul", "Div"):
            continue
        factors = [constant_of(each) for each in node.inputs if is_constant(each)]
        if len(factors) == 1 and factors[0].size > 1:
            product = node.outputs[0]
            zeros = rewriter.constant(f"{product.name}_zeros", np.zeros_like(factors[0]))
            same = rewriter.add("Add", [product, zeros], f"{product.name}_offset", product.dtype, node.graph)
            same.shape = product.shape
            reader.replace_input_with(0, same)
    rewriter.finish()
