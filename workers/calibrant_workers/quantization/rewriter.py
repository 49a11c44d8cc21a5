"""Small helpers for reading constants and adding nodes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from calibrant_workers.arrays import Array, reduced
from calibrant_workers.graph.editing import Editor


def name_of(item: ir.Value | ir.Node | None) -> str:
    assert item is not None
    return item.name or ""


def input_of(node: ir.Node, index: int) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def is_constant(value: ir.Value | None) -> bool:
    return value is not None and value.const_value is not None and not value.is_graph_input()


def constant_of(value: ir.Value | None) -> Array:
    assert value is not None
    assert value.const_value is not None
    return value.const_value.numpy()


def peak(array: Array) -> float:
    """The greatest finite magnitude."""
    highest = max(float(reduced(array, "max")), -float(reduced(array, "min"))) if array.size else 0.0
    return highest if np.isfinite(highest) else peak(array[np.isfinite(array)])


def channel_peaks(constant: ir.Value, axis: int | None) -> Array:
    """The greatest magnitude along an axis of floats, finite or not. A weight is read for it only once."""
    assert constant.const_value is not None
    known: dict[int | None, Array] = constant.const_value.meta.setdefault("channel_peaks", {})
    if axis is None and known:
        return np.asarray(next(iter(known.values())).max(initial=0))
    if axis not in known:
        array = constant_of(constant)
        others = tuple(each for each in range(array.ndim) if each != axis)
        known[axis] = np.maximum(array.max(others, initial=0), -array.min(others, initial=0))
    return known[axis]


def constant_peak(constant: ir.Value) -> float:
    """The greatest finite magnitude of a constant of floats."""
    highest = float(channel_peaks(constant, None))
    return highest if np.isfinite(highest) else peak(constant_of(constant))


def nodes_by_name(model: ir.Model) -> dict[str, ir.Node]:
    return {name_of(node): node for node in model.graph}


class Rewriter(Editor):
    """Adds nodes in any order; `finish` sorts them and drops the constants that lost their readers."""

    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self.graph = model.graph
        self.nodes = nodes_by_name(model)

    def add(
        self,
        op: str,
        inputs: Sequence[ir.Value | None],
        name: str,
        dtype: ir.DataType | None,
        inside: ir.Graph | None = None,
        **attributes: Any,
    ) -> ir.Value:
        output = ir.val(self.unique(name), dtype)
        node = ir.node(op, inputs, attributes, outputs=[output], name=self.unique(f"{name}/{op}"))
        (self.graph if inside is None else inside).append(node)
        return output

    def derive(
        self, value: ir.Value, suffix: str, change: Callable[[Array], Array], dtype: ir.DataType | None = None
    ) -> ir.Value:
        """Add a changed copy of a constant."""
        return self.constant(f"{value.name}_{suffix}", self.changed(value, change, dtype))

    @staticmethod
    def changed(
        value: ir.Value, change: Callable[[Array], Array], dtype: ir.DataType | None
    ) -> ir.LazyTensor:
        """It is computed when it is read, so that weights do not pile up."""
        source = value.const_value
        assert source is not None
        kind = dtype or source.dtype
        return ir.LazyTensor(
            lambda: ir.Tensor(np.asarray(change(source.numpy()), kind.numpy())),
            kind,
            ir.Shape(source.shape.numpy()),
        )

    def take_over(self, value: ir.Value, successor: ir.Value, readers: Sequence[tuple[ir.Node, int]]) -> None:
        """Let `successor` stand for `value` at these readers and, under its name, as a graph output."""
        successor.shape = value.shape
        for reader, index in readers:
            reader.replace_input_with(index, successor)
        if value.graph is not None and value.is_graph_output():
            outputs = value.graph.outputs
            for index, output in enumerate(outputs):
                if output is value:
                    outputs[index] = successor
            value.name, successor.name = self.unique(f"{value.name}_inner"), value.name

    def finish(self) -> None:
        for graph in (self.graph, *self.graph.subgraphs()):
            for name, value in list(graph.initializers.items()):
                if not value.uses() and not value.is_graph_output():
                    del graph.initializers[name]
        self.graph.sort()
