"""The share of a graph's multiply-adds that are in INT8, whichever tool wrote it."""

import math

import onnx
import onnxruntime

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# These only move or choose among their first input's values, so a tool may put its pair before them.
MOVES = (
    *("Cast", "Expand", "Flatten", "Gather", "Identity", "MaxPool", "Reshape"),
    *("Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
)


def int8_share(path, feeds):
    """In percent of all products, attention's too. One is in INT8 if both operands are dequantized."""
    model = onnx.load(path)
    varying, restored, products = set(feeds), set(), []
    for node in model.graph.node:
        if not varying.isdisjoint(node.input):
            varying.update(node.output)
            if node.op_type in PRODUCTS:
                products.append(node)
        if (
            node.op_type == "DequantizeLinear"
            or (node.op_type in MOVES and node.input[0] in restored)
            or (node.op_type == "Concat" and restored.issuperset(node.input))
        ):
            restored.update(node.output)
    shapes = run_for_shapes(model, {name for node in products for name in tensors_of(node)}, feeds)
    costs = [(multiply_adds(node, shapes), restored.issuperset(node.input[:2])) for node in products]
    return 100 * sum(cost for cost, is_int8 in costs if is_int8) / sum(cost for cost, _ in costs)


def tensors_of(node):
    return *node.input[:2], node.output[0]


def multiply_adds(node, shapes):
    left, right, result = (shapes[name] for name in tensors_of(node))
    if node.op_type == "MatMul":
        return math.prod(result) * left[-1]
    if node.op_type == "Gemm":
        return math.prod(left) * result[1]
    return math.prod(result if node.op_type == "Conv" else left) * math.prod(right[1:])


def run_for_shapes(model, names, feeds):
    """Shape inference gives up on many exported graphs, and a run does not."""
    asked = {f"{name} shape": name for name in names}
    for output, name in asked.items():
        model.graph.node.append(onnx.helper.make_node("Shape", [name], [output]))
        model.graph.output.append(onnx.helper.make_tensor_value_info(output, onnx.TensorProto.INT64, [None]))
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    shapes = session.run(list(asked), feeds)
    return {name: shape.tolist() for name, shape in zip(asked.values(), shapes, strict=True)}
