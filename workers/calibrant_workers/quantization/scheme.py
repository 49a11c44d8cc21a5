"""From a float model and a set of choices to the graphs that are evaluated and built."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from calibrant_workers.graph.tensors import float_activations
from calibrant_workers.quantization.fp16 import convert_to_fp16, is_fp16
from calibrant_workers.quantization.fp32_nodes import find_fp32_nodes
from calibrant_workers.quantization.grids import Grid
from calibrant_workers.quantization.placement import place
from calibrant_workers.quantization.qdq import activation_scales, insert_qdq
from calibrant_workers.quantization.weights import round_layers


@dataclass(frozen=True)
class Scheme:
    grid: Grid
    ranges: Mapping[str, float]  # amax by tensor. One without a range stays in float.
    keep_float: Sequence[str] = ()
    float_tensors: Mapping[str, str] = field(default_factory=dict)
    float_layers: Mapping[str, str] = field(default_factory=dict)


class Quantizer:
    def __init__(self, model: ir.Model, scheme: Scheme) -> None:
        self.model, self._scheme = model.clone(), scheme
        unranged = {name: "has no range" for name in float_activations(model) if name not in scheme.ranges}
        self.placement = place(
            self.model,
            scheme.keep_float,
            float_layers=scheme.float_layers,
            float_tensors=unranged | dict(scheme.float_tensors),
        )
        self.scales = activation_scales(self.placement, scheme.ranges, scheme.grid)
        self.weights = round_layers(self.model, self.placement.layers, scheme.grid)

    def graph(self) -> ir.Model:
        """Q/DQ, with the rest in the model's own precision."""
        return self._with_qdq(self.model.clone())

    def fp16_graph(self, peaks: Mapping[str, float]) -> tuple[ir.Model, dict[str, str]]:
        """Q/DQ with the rest in FP16, and the reason for each node that stays FP32."""
        model, fp32_nodes = fp16_graph(self.model, peaks)
        return self._with_qdq(model), fp32_nodes

    def _with_qdq(self, model: ir.Model) -> ir.Model:
        insert_qdq(model, self.placement, self.scales, self.weights, self._scheme.grid)
        return model


def fp16_graph(model: ir.Model, peaks: Mapping[str, float]) -> tuple[ir.Model, dict[str, str]]:
    converted = model.clone()
    if is_fp16(model):
        return converted, {}
    fp32_nodes = find_fp32_nodes(model.graph, peaks)
    convert_to_fp16(converted, fp32_nodes)
    return converted, fp32_nodes
