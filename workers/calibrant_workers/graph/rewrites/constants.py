"""Compute ahead what depends on constants alone, so that every weight is an initializer.

Q/DQ, random operators and whatever would make the file much larger are left in the graph.
"""

import math

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from calibrant_workers.graph.editing import constant_value
from calibrant_workers.graph.memory import known_bytes
from calibrant_workers.graph.runtime import RuntimeRefusalError, run_once
from calibrant_workers.graph.tensors import FLOAT_TYPES, is_op, is_random

_KEPT = frozenset({"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "If", "Loop", "Scan"})
_GROWING = frozenset({"ConstantOfShape", "Expand", "Tile", "Range", "EyeLike", "OneHot"})
_MAX_GROWN_VALUES = 2**16
_MAX_GROWN_BYTES = 2**28  # By any other operator, as when two thin matrices multiply to a weight.
_MAX_GROUP_BYTES = 2**29


def lift_constants(model: ir.Model) -> None:
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)


def fold_constants(model: ir.Model) -> None:
    """Needs inferred shapes, to know what would grow."""
    for graph in list(model.graphs()):
        for node in graph:
            if _is_foldable(node, set()):
                _fold_lazily(node)
        while (group := _next_group(graph)) and _fold_together(model, group):
            pass


def _is_foldable(node: ir.Node, computed: set[ir.Value]) -> bool:
    if node.domain or node.op_type in _KEPT or is_random(node) or not node.inputs:
        return False
    if not all(value is None or value.const_value is not None or value in computed for value in node.inputs):
        return False
    if any(value.is_graph_output() or not isinstance(value.type, ir.TensorType) for value in node.outputs):
        return False
    if node.op_type in _GROWING and not _makes_weight(node):
        shape = node.outputs[0].shape
        return shape is not None and shape.is_static() and math.prod(shape.numpy()) <= _MAX_GROWN_VALUES
    largest = max((_bytes_as_floats(value) for value in node.inputs if value), default=0)
    return known_bytes(node) <= _MAX_GROWN_BYTES + len(node.inputs) * largest


def _makes_weight(node: ir.Node) -> bool:
    """Whether a product takes its result, of a known size, or what constants alone then make of that."""
    reached, pending = {node}, [node] if known_bytes(node) else []
    while pending:
        for reader in {reader for value in pending.pop().outputs for reader in value.consumers()} - reached:
            if is_op(reader, "Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"):
                return True
            if all(
                not each or each.const_value is not None or each.producer() in reached
                for each in reader.inputs
            ):
                reached.add(reader)
                pending.append(reader)
    return False


def _bytes_as_floats(value: ir.Value) -> int:
    shape = value.shape if value.const_value is None else ir.Shape(value.const_value.shape.numpy())
    return 4 * math.prod(shape.numpy()) if shape is not None and shape.is_static() else 0


def _fold_lazily(node: ir.Node) -> None:
    """Fold the steps that exporters put on every weight, without reading the weight."""
    source, output = node.inputs[0], node.outputs[0]
    if source is None or (tensor := source.const_value) is None or output.dtype is None:
        return
    dtype = output.dtype
    if is_op(node, "Identity"):
        output.replace_all_uses_with(source)
        assert node.graph is not None
        node.graph.remove(node, safe=True)
    elif is_op(node, "Transpose") and dtype in FLOAT_TYPES:
        axes = list(node.attributes.get_ints("perm") or reversed(range(len(tensor.shape))))
        shape = ir.Shape([tensor.shape.numpy()[axis] for axis in axes])
        _install(
            output, ir.LazyTensor(lambda: ir.Tensor(tensor.numpy().transpose(axes).copy()), dtype, shape)
        )
    elif is_op(node, "Cast") and {tensor.dtype, dtype} <= FLOAT_TYPES:

        def cast() -> ir.TensorProtocol:
            with np.errstate(over="ignore"):
                return ir.Tensor(tensor.numpy().astype(dtype.numpy()))

        _install(output, ir.LazyTensor(cast, dtype, ir.Shape(tensor.shape.numpy())))


def _next_group(graph: ir.Graph) -> list[ir.Node]:
    group: list[ir.Node] = []
    computed: set[ir.Value] = set()
    size = 0
    for node in graph:
        if _is_foldable(node, computed):
            needed = sum(value.const_value.nbytes for value in node.inputs if value and value.const_value)
            if size + needed <= _MAX_GROUP_BYTES:
                group.append(node)
                computed.update(node.outputs)
                size += needed
    return group


def _fold_together(model: ir.Model, group: list[ir.Node]) -> bool:
    members = set(group)
    results = [value for node in group for value in node.outputs if not members.issuperset(value.consumers())]
    constants = {value: None for node in group for value in node.inputs if value and value.const_value}
    view = ir.GraphView(
        [], results, nodes=group, initializers=list(constants), opset_imports=model.opset_imports, name="fold"
    )
    try:
        proto = ir.to_proto(ir.Model(view, ir_version=model.ir_version))  # type: ignore[arg-type]
        arrays = run_once(proto.SerializeToString(), {}) if results else []
    except RuntimeRefusalError:
        return False  # The graph is just as correct unfolded.
    graph = group[0].graph
    assert graph is not None
    for value, array in zip(results, arrays, strict=True):
        folded = constant_value(value.name, ir.Tensor(array))
        value.replace_all_uses_with(folded)
        graph.register_initializer(folded)
    graph.remove(group, safe=True)
    return True


def _install(output: ir.Value, tensor: ir.TensorProtocol) -> None:
    node = output.producer()
    assert node is not None
    assert node.graph is not None
    folded = constant_value(output.name, tensor)
    output.replace_all_uses_with(folded)
    node.graph.register_initializer(folded)
    node.graph.remove(node, safe=True)
