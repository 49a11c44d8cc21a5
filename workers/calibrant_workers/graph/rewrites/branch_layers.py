"""Bring the layers in an `If`'s branches to the main graph, where they are calibrated, and put them back.

The rest of a branch is cut into pieces, each an `If` on the same condition. So a lifted layer reads its real
input where its branch is taken, and elsewhere the smallest tensor of zeros that it can take. Nothing else
ever runs on an input that was not meant for it.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from calibrant_workers.graph.branches import (
    SIDES,
    branch_of,
    conditionals,
    inline_branch,
    name_values_apart,
    open_branch,
)
from calibrant_workers.graph.editing import Editor
from calibrant_workers.graph.rewrites.opset import mark_converted
from calibrant_workers.graph.rewrites.shapes import forget_shapes, infer_shapes
from calibrant_workers.graph.tensors import is_op, only_consumer, with_inner

_IDLE = "calibrant_idle"  # The name of a piece's other branch.
# They take any shape, and fuse with the layer before them if they have its precision.
_FOLLOWERS = (
    *("BatchNormalization", "Clip", "Elu", "Gelu", "HardSigmoid", "HardSwish"),
    *("LeakyRelu", "Relu", "Sigmoid", "Tanh"),
)
Operand = tuple[int, tuple[int, ...]]  # A layer's activation: its index, and its least shape.


def lift_layers(model: ir.Model) -> None:
    """Needs inferred types. Layers in a loop stay where they are."""
    if not conditionals(model):
        return
    name_values_apart(model)
    if _lift_from(model, Editor(model), model.graph):
        mark_converted(model)
        forget_shapes(model)
        infer_shapes(model)


def restore_branches(model: ir.Model) -> None:
    """Undo `lift_layers`. What a layer has gained since, such as Q/DQ and casts, goes with it."""
    if any(_piece_side(node) is not None for node in model.graph):
        _restore_in(model, Editor(model), model.graph)
        RemoveUnusedNodesPass()(model)
        forget_shapes(model)
        infer_shapes(model)


def idle_nodes(graph: ir.Graph, peaks: Mapping[str, float]) -> list[ir.Node]:
    """The lifted nodes that have seen nothing but zeros, since no sample took their branch."""
    idle: dict[ir.Node | None, None] = {}
    for node in graph:
        sources = [(each, each.producer()) for each in node.inputs if each]
        if not is_op(node, "If") and any(
            maker in idle or (maker and _piece_side(maker) is not None and peaks.get(each.name or "") == 0)
            for each, maker in sources
        ):
            idle[node] = None
    return list(filter(None, idle))


def _lift_from(model: ir.Model, editor: Editor, graph: ir.Graph) -> bool:
    lifted = False
    for owner in [node for node in graph if is_op(node, "If")]:
        for side in SIDES:
            lifted |= _lift_from(model, editor, branch := branch_of(owner, side))
            is_typed = all(
                isinstance(v.type, ir.TensorType) for node in branch for v in node.outputs if v.uses()
            )
            if is_typed and any(map(_operand, branch)):
                open_branch(model, editor, branch)
                _Cutting(editor, owner, side).run()
                lifted = True
    return lifted


class _Cutting:
    def __init__(self, editor: Editor, owner: ir.Node, side: bool) -> None:
        assert owner.graph is not None
        self._editor, self._owner, self._side = editor, owner, side
        self._outer, self._branch = owner.graph, branch_of(owner, side)

    def run(self) -> None:
        """What follows the last layer stays in the branch."""
        waiting: list[ir.Node] = []
        gates: dict[tuple[ir.Value | None, tuple[int, ...]], ir.Value] = {}
        for node in list(self._branch):
            if node.graph is not self._branch:
                continue
            if not (operand := _operand(node)):
                waiting.append(node)
                continue
            index, shape = operand
            if (key := (node.inputs[index], shape)) not in gates:
                gate = self._cut(waiting, node, index, shape)
                gates[key] = gates[node.inputs[index], shape] = gate  # The cut may have replaced its input.
                waiting = []
            node.replace_input_with(index, gates[key])
            chain = [node]
            while (reader := only_consumer(chain[-1].outputs[0])) and _follows(reader, node):
                chain.append(reader)
            self._branch.remove(chain)
            self._outer.insert_before(self._owner, chain)

    def _cut(self, nodes: list[ir.Node], layer: ir.Node, index: int, shape: tuple[int, ...]) -> ir.Value:
        """Move these nodes into a piece, and return its output for the layer."""
        editor, source = self._editor, layer.inputs[index]
        assert source is not None
        gate = editor.node(layer.name or "", "Identity", [source])
        gate.outputs[0].type, gate.outputs[0].name = source.type, editor.unique(f"{source.name}_taken")
        inside = {gate, *_with_inner(nodes)}
        kept = [v for node in nodes for v in node.outputs if not inside.issuperset(v.consumers())]
        results = [gate.outputs[0], *kept]
        self._branch.remove(nodes)
        shapes = [shape, *((1,) * len(value.shape or ()) for value in kept)]
        zeros = [self._zeros(value, each) for value, each in zip(results, shapes, strict=True)]
        name = editor.unique(f"{layer.name}/If")
        branches = {
            SIDES[self._side]: ir.Graph([], results, nodes=[*nodes, gate], name=name),
            SIDES[not self._side]: ir.Graph([], [each.outputs[0] for each in zeros], nodes=zeros, name=_IDLE),
        }
        piece = ir.node("If", self._owner.inputs, branches, num_outputs=len(results), name=name)
        for inner, outer in zip(results, piece.outputs, strict=True):
            outer.name, outer.type = inner.name, inner.type
            inner.name, inner.shape = editor.unique(f"{inner.name}_inner"), None
            for use in list(inner.uses()):
                if use.node not in inside:
                    use.node.replace_input_with(use.idx, outer)
        self._outer.insert_before(self._owner, piece)
        return piece.outputs[0]

    def _zeros(self, like: ir.Value, shape: tuple[int, ...]) -> ir.Node:
        assert like.dtype is not None
        node = self._editor.node(f"{like.name}/idle", "Identity", [np.zeros(shape, like.dtype.numpy())])
        node.outputs[0].type = like.type
        return node


def _operand(node: ir.Node) -> Operand | None:
    """None for any node but a layer with constant weights."""
    if not is_op(node, "Conv", "ConvTranspose", "Gemm", "MatMul") or "output_shape" in node.attributes:
        return None
    varying = [index for index, each in enumerate(node.inputs) if each and each.const_value is None]
    if varying not in ([0], [1]) or (varying == [1] and "Conv" in node.op_type):
        return None
    (index,) = varying
    source, (weight, *bias) = node.inputs[index], _constant_shapes(node)
    if source is None or source.dtype is None or len(weight) < 2:
        return None
    if node.op_type == "Conv":
        dilations = node.attributes.get_ints("dilations") or [1] * len(weight[2:])
        extent = ((size - 1) * step + 1 for size, step in zip(weight[2:], dilations, strict=True))
        return 0, (1, weight[1] * node.attributes.get_int("group", 1), *extent)
    if node.op_type == "ConvTranspose":
        cropped = sum(node.attributes.get_ints("pads", [0]))
        return 0, (1, weight[0], *[1 + cropped] * len(weight[2:]))
    if any((len(each) > 1 and each[index] > 1) or (index and each[-1:] > (1,)) for each in bias):
        return None  # It has a value for each sample.
    flipped = [bool(node.attributes.get_int(flag, 0)) for flag in ("transA", "transB")]
    depth = weight[-1 if flipped[1 - index] != bool(index) else -2]
    matrix = (depth, 1) if flipped[index] != bool(index) else (1, depth)
    rank = 2 if source.shape is None else len(source.shape)
    return index, (depth,) if rank == 1 else (*[1] * (rank - 2), *matrix)


def _follows(node: ir.Node, layer: ir.Node) -> bool:
    constants = _constant_shapes(node)
    if len(node.outputs) > 1 or len(constants) != sum(map(bool, node.inputs)) - 1:
        return False
    is_bias = is_op(node, "Add") and is_op(layer, "MatMul") and len(constants[0]) == 1
    return is_op(node, *_FOLLOWERS) or (is_bias and constants[0] == _constant_shapes(layer)[0][-1:])


def _constant_shapes(node: ir.Node) -> list[tuple[int, ...]]:
    return [tuple(v.const_value.shape.numpy()) for v in node.inputs if v and v.const_value is not None]


def _with_inner(nodes: list[ir.Node]) -> set[ir.Node]:
    return {*with_inner(*nodes)}


def _piece_side(node: ir.Node) -> bool | None:
    """On which side a piece does its work. None for any other node."""
    sides = SIDES if is_op(node, "If") else ()
    return next((side for side in sides if branch_of(node, not side).name == _IDLE), None)


def _restore_in(model: ir.Model, editor: Editor, graph: ir.Graph) -> None:
    for owner in [node for node in graph if is_op(node, "If") and _piece_side(node) is None]:
        for side in SIDES:
            own = _serving_only(graph, branch := branch_of(owner, side))
            pieces = [n for n in own if _piece_side(n) is side and n.inputs[0] is owner.inputs[0]]
            if pieces:
                graph.remove(own)
                branch.insert_before(branch[0], own)
                for piece in pieces:
                    inline_branch(model, editor, piece, side)
                _restore_in(model, editor, branch)
                _drop_round_trips(branch)


def _serving_only(graph: ir.Graph, branch: ir.Graph) -> list[ir.Node]:
    """The nodes whose results nothing but this branch needs, in order."""
    inside, own = {*branch.all_nodes()}, []
    for node in reversed(graph):
        readers = {reader for value in node.outputs for reader in value.consumers()}
        if readers and readers <= inside and not any(value.is_graph_output() for value in node.outputs):
            own.append(node)
            inside |= _with_inner([node])
    return own[::-1]


def _drop_round_trips(graph: ir.Graph) -> None:
    """A piece passed FP16 values on as FP32, and those casts would part two layers that can fuse."""
    for node in graph:
        if is_op(node, "Cast") and (result := node.outputs[0]).dtype == ir.DataType.FLOAT16:
            maker = node.inputs[0] and node.inputs[0].producer()
            while maker and is_op(maker, "Identity"):
                maker = maker.inputs[0] and maker.inputs[0].producer()
            if maker and is_op(maker, "Cast") and maker.outputs[0].dtype == ir.DataType.FLOAT:
                source = maker.inputs[0]
                if source and source.dtype == result.dtype and not result.is_graph_output():
                    result.replace_all_uses_with(source)
