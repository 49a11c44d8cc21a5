"""Giving random operators the same numbers in every graph and every run, so that two models can be compared.

ONNX Runtime's own seeds start a stream that moves on with each run, so a batch would get other numbers
whenever another had gone before it. Here each node reads a table, from its start, for as far as it needs.
"""

import zlib
from typing import Any

import numpy as np
import onnx_ir as ir

from calibrant_workers.graph.editing import Editor, replace_node
from calibrant_workers.graph.tensors import is_random

_TABLE_SIZE = 65_521  # A prime, so that no axis repeats it.


def seed_random_nodes(model: ir.Model) -> None:
    for node in [node for node in model.graph.all_nodes() if is_random(node)]:
        _Seeded(Editor(model), node).replace()


class _Seeded:
    def __init__(self, editor: Editor, node: ir.Node) -> None:
        self._editor, self._node = editor, node
        self._generator = np.random.default_rng(zlib.crc32((node.name or "").encode()))

    def replace(self) -> None:
        node, op = self._node, self._add
        source, attributes = next(iter(node.inputs), None), node.attributes
        shape = op("Shape", source) if source else np.array(attributes.get_ints("shape"), np.int64)
        if node.op_type.startswith("RandomNormal"):
            mean, scale = attributes.get_float("mean", 0), attributes.get_float("scale", 1)
            result = self._draw(shape, mean + scale * self._generator.standard_normal(_TABLE_SIZE))
        elif node.op_type.startswith("RandomUniform"):
            result = self._uniform(shape, attributes.get_float("low", 0), attributes.get_float("high", 1))
        elif node.op_type == "Bernoulli":
            result = op("Less", self._uniform(shape), self._float(source))
        elif node.op_type == "Multinomial":  # The greatest of the logits plus Gumbel noise.
            draws = op("Concat", np.array([attributes.get_int("sample_size", 1)]), shape, axis=0)
            noisy = op(
                "Add", self._float(source), self._draw(draws, self._generator.gumbel(size=_TABLE_SIZE))
            )
            result = op("Transpose", op("ArgMax", noisy, axis=2, keepdims=0), perm=[1, 0])
        else:
            result = self._dropout(shape)
        default = (
            ir.DataType.INT32 if node.op_type == "Multinomial" else None if source else ir.DataType.FLOAT
        )
        dtype = attributes.get_int("dtype") or default
        replace_node(node, op("Cast", result, to=int(dtype)) if dtype else op("CastLike", result, source))

    def _dropout(self, shape: Any) -> ir.Value:
        (source, ratio, training), op = self._node.inputs, self._add
        share = op("Mul", self._float(ratio) if ratio else np.float32(0.5), self._float(training))
        kept = op("GreaterOrEqual", self._uniform(shape), share)
        for mask in self._node.outputs[1:]:
            mask.replace_all_uses_with(kept, replace_graph_outputs=True)
            kept.name, kept.type = mask.name or kept.name, mask.type
        return op("Div", op("Mul", self._float(source), self._float(kept)), op("Sub", np.float32(1), share))

    def _uniform(self, shape: Any, low: float = 0, high: float = 1) -> ir.Value:
        return self._draw(shape, low + (high - low) * self._generator.random(_TABLE_SIZE))

    def _draw(self, shape: Any, table: Any) -> ir.Value:
        op = self._add
        positions = op("Range", np.int64(0), op("ReduceProd", shape, keepdims=0), np.int64(1))
        values = op("Gather", table.astype(np.float32), op("Mod", positions, np.int64(_TABLE_SIZE)))
        return op("Reshape", values, shape, allowzero=1)

    def _float(self, value: ir.Value | None) -> ir.Value:
        return self._add("Cast", value, to=ir.DataType.FLOAT.value)

    def _add(self, op_type: str, *operands: Any, **attributes: Any) -> ir.Value:
        return self._editor.before(self._node, op_type, *operands, **attributes)
