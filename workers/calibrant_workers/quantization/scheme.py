"""From a float model and a set of choices to the graphs that are evaluated and built."""

import copy
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import onnx_ir as ir

from calibrant_workers.arrays import Array
from calibrant_workers.graph.rewrites.branch_layers import restore_branches
from calibrant_workers.graph.tensors import all_values
from calibrant_workers.quantization.activation_profile import ActivationProfile
from calibrant_workers.quantization.algorithms.bias_correction import lost_mean, rounded_mean
from calibrant_workers.quantization.algorithms.regions import Region, find_regions
from calibrant_workers.quantization.algorithms.shifting import (
    fit_bias_to_fp16,
    halving_the_step,
    leave_to_saturation,
    offset_noise,
)
from calibrant_workers.quantization.algorithms.smoothing import Rescaling, is_smoothing, smooth
from calibrant_workers.quantization.bias import add_bias, bias_of
from calibrant_workers.quantization.fp16 import convert_to_fp16, is_fp16
from calibrant_workers.quantization.fp32_nodes import is_outside_fp16, settle_fp32_nodes
from calibrant_workers.quantization.grids import (
    FP8,
    INT8,
    Format,
    QuantizedWeight,
    round_layers,
    weight_scales,
)
from calibrant_workers.quantization.layers import Layer
from calibrant_workers.quantization.optional_pairs import OptionalPairs
from calibrant_workers.quantization.placement import Placement, place
from calibrant_workers.quantization.product_factors import factor_products
from calibrant_workers.quantization.qdq import activation_scales, insert_qdq
from calibrant_workers.quantization.rewriter import Rewriter, name_of, nodes_by_name, peak
from calibrant_workers.quantization.thresholds import Thresholds
from calibrant_workers.thread_pool import side_by_side

_LARGE_BIAS = "its input is centred, and the bias that makes up for that needs more digits than FP16 has"


@dataclass(frozen=True)
class TunedLayer:
    codes: Array
    mean: Array  # Of the vectors that the weight multiplies, after smoothing: [groups, K].
    rows: Array  # A sample of its input's channels, after smoothing.
    fed_mean: Array | None = None  # As `mean`, but measured in the quantized model.

    def shifted(self, amount: float) -> "TunedLayer":
        fed_mean = None if self.fed_mean is None else self.fed_mean - amount
        return TunedLayer(self.codes, self.mean - amount, self.rows - amount, fed_mean)


@dataclass(frozen=True)
class Scheme:
    """Tensors go by their names in the model as it was before smoothing."""

    format: Format
    ranges: Mapping[str, float]  # amax after smoothing. A tensor without one stays in float.
    keep_float: Sequence[str] = ()
    float_tensors: Mapping[str, str] = field(default_factory=dict)
    float_layers: Mapping[str, str] = field(default_factory=dict)
    rescalings: Mapping[str, Rescaling] = field(default_factory=dict)  # By region.
    tuned: Mapping[str, TunedLayer] = field(default_factory=dict)
    pads: bool = False  # Whether to shift before padding too, where a Pad makes that right.
    pools: bool = True  # And after a MaxPool.
    blocks: Mapping[str, Path] = field(default_factory=dict)  # By layer: its tuned weight, in blocks.
    scaled_after: Collection[str] = ()  # Layers whose weights' scales by channel go after the product.
    centres_in_fp32: bool = False  # FP16 moves a centred tensor's many zeros across a step of the grid.


class Quantizer:
    def __init__(self, model: ir.Model, scheme: Scheme) -> None:
        self.model, self.scheme = model.clone(), scheme  # The float model, smoothed.
        self.grid = scheme.format.weights
        self.renamed: dict[str, str] = {}
        self.ranges = ranges = dict(scheme.ranges)
        self.late_shifts: dict[str, float] = {}  # By layer: a shift of its input that tuning did not know of.
        self.regions: list[Region] = []  # The smoothed ones.
        self._original, self._rescalings = model, dict[str, Rescaling]()
        if scheme.rescalings or scheme.pads:
            # Regions are those of the tuning, when no layer had yet been given up; some are needless since.
            read = set(self._place(ranges, scheme.float_layers).tensors)
            regions = find_regions(self.model, self._place(ranges, {}))
            rescalings = self._with_late_shifts(regions, read) if self.grid is INT8 else scheme.rescalings
            self.regions = [each for each in regions if each.name in rescalings and read & {*each.tensors}]
            self._rescalings = {each.name: rescalings[each.name].shifting(read) for each in self.regions}
            self.renamed = smooth(self.model, self.regions, self._rescalings)
            ranges = {self.renamed.get(name, name): amax for name, amax in ranges.items()}
        self.shifts = {name: by for each in self._rescalings.values() for name, by in each.shifts.items()}
        self._floors = _clips(self.model) - _clips(model)
        self.placement = self._place(ranges, scheme.float_layers)
        self.scales = (
            activation_scales(self.placement, ranges, grid) if (grid := scheme.format.activations) else {}
        )
        self._nodes = nodes_by_name(self.model)
        self._weights: dict[str, QuantizedWeight] = {}
        self._lost: dict[str, Array] = {}

    def unshifted(self) -> ir.Model:
        """The float model on which to judge FP16, since only quantized layers get biases that it holds."""
        rescalings = {name: each.shifting(()) for name, each in self._rescalings.items()}
        smooth(model := self._original.clone(), self.regions, rescalings)
        return model

    @property
    def centred_convolutions(self) -> dict[str, str]:
        """With the reason for which each may need an FP32 result."""
        centred = (each for each in self.regions if self._rescalings[each.name].centres is not None)
        return {layer.name: _LARGE_BIAS for each in centred for layer in each.readers if layer.op == "Conv"}

    def writing(self, scheme: Scheme) -> Self:
        """For a scheme that differs only in how the graph is written."""
        other = copy.copy(self)
        other.scheme = scheme
        return other

    def retuned(self, name: str, tuned: TunedLayer) -> Self:
        other = self.writing(replace(self.scheme, tuned={**self.scheme.tuned, name: tuned}))
        other._weights = {key: each for key, each in self._weights.items() if key != name}
        other._lost = {key: each for key, each in self._lost.items() if key != name}
        return other

    def stays_in_fp16(self, peaks: Mapping[str, float]) -> bool:
        """Whether what smoothing changes is sure to fit FP16, given the peaks before it."""
        for region in self.regions:
            rescaling = self._rescalings[region.name]
            shift = 0 if rescaling.centres is None else peak(rescaling.centres)
            least, most = float(rescaling.divisors.min()), float(rescaling.divisors.max())
            before = [peaks.get(name, math.inf) for name in region.changed]
            after = [bound for each in before for bound in ((each + shift) / least, each / most)]
            results = [2 * peaks.get(layer.output, math.inf) for layer in region.readers]
            if any(map(is_outside_fp16, (*before, *after, *results))):
                return False
        return True

    def needs_bias_first(self, layer: Layer) -> bool:
        """Whether it is a convolution whose result would suffer from FP16 before its bias is added."""
        if layer.op != "Conv" or layer.input not in self.shifts or layer.name not in self.scheme.tuned:
            return False
        tuned, errors = self._tuned(layer)
        weight = self._weights_of([layer])[layer.name]
        return offset_noise(layer, weight, tuned.mean, errors) > Thresholds.most_offset_noise

    def with_pairs(self, groups: Sequence[OptionalPairs]) -> Self:
        other, grid = copy.copy(self), self.grid
        other.model = self.model.clone()
        rewriter = Rewriter(other.model)
        ranges = {name: amax for group in groups for name, amax in group.prepare(rewriter, grid).items()}
        rewriter.finish()
        other.scales = {name: amax / grid.limit for name, amax in ranges.items()} | self.scales
        edges = [*self.placement.edges, *(edge for group in groups for edge in group.edges)]
        other.placement = replace(self.placement, edges=edges)
        return other

    def graph(self) -> ir.Model:
        """Q/DQ, with the rest in the model's own precision."""
        model = self.model.clone()
        self.correct(model, self.placement.layers)
        self.quantize(model, self.placement)
        return model

    def fp16_graph(self, profile: ActivationProfile) -> tuple[ir.Model, dict[str, str]]:
        """Q/DQ with the rest in FP16, and the reason for each node that stays FP32."""
        quantized = {layer.name for layer in self.placement.layers}
        model = self.model.clone()
        self.correct(model, self.placement.layers)
        centring = [
            node for node in model.graph if node.op_type == "Add" and is_smoothing(node)
        ] * self.scheme.centres_in_fp32
        wide = {name: why for name, why in profile.fp16_unsafe.items() if name not in quantized}
        wide |= {name: why for name, why in profile.wide_layers.items() if name in quantized}
        narrowed = narrow_to_fp16(
            model, profile.peaks, wide | {name_of(node): "it centres a tensor" for node in centring}
        )
        self.quantize(
            model, self.placement, narrowed.factors, {name_of(node.outputs[0]) for node in centring}
        )
        restore_branches(model)
        return model, narrowed.fp32_nodes

    def correct(self, model: ir.Model, layers: list[Layer]) -> None:
        """Correct the biases of those layers that were tuned."""
        tuned = [layer for layer in layers if layer.name in self.scheme.tuned]
        rewriter, weights = Rewriter(model), self._weights_of(tuned)

        def find(layer: Layer) -> None:
            (tuned, errors), node = self._tuned(layer), self._nodes[layer.name]
            fed = rounded_mean(layer, tuned.mean, errors) if tuned.fed_mean is None else tuned.fed_mean
            lost = lost_mean(layer, layer.weight(node), weights[layer.name], tuned.mean, fed)
            if layer.input in self.shifts or layer.name in self.late_shifts:
                bias = lost + bias_of(layer, node)
                weights[layer.name], change = fit_bias_to_fp16(layer, weights[layer.name], tuned.mean, bias)
                lost += change
            self._lost[layer.name] = lost

        side_by_side(find, [layer for layer in tuned if layer.name not in self._lost])
        for layer in tuned:
            add_bias(rewriter, layer, self._lost[layer.name])
        rewriter.finish()

    def quantize(
        self,
        model: ir.Model,
        placement: Placement,
        factors: Mapping[str, float] | None = None,
        read_in_fp32: Collection[str] = (),
    ) -> None:
        weights = self._weights_of(placement.layers)
        scheme = self.scheme
        insert_qdq(
            model,
            placement,
            self.scales,
            weights,
            self.grid,
            factors or {},
            scheme.scaled_after,
            read_in_fp32,
        )
        leave_to_saturation(model, self._floors)

    def _tuned(self, layer: Layer) -> tuple[TunedLayer, Array]:
        """With what rounding takes from its input's rows."""
        tuned = self.scheme.tuned[layer.name].shifted(self.late_shifts.get(layer.name, 0))
        return tuned, self.grid.rounding_errors(tuned.rows, self.scales[layer.input])

    def _with_late_shifts(self, regions: list[Region], read: set[str]) -> dict[str, Rescaling]:
        """Those that a builder may do without. Only tuned layers get a bias that FP16 holds."""
        scheme, rescalings = self.scheme, dict(self.scheme.rescalings)
        for region in regions:
            tensors = [layer.input for layer in region.paddable] * scheme.pads + region.pooled * scheme.pools
            for tensor in tensors:
                readers = [layer.name for layer in region.readers if layer.input == tensor]
                if tensor in read and readers and scheme.tuned.keys() >= {*readers}:
                    amount, self.ranges[tensor] = halving_the_step(self.ranges[tensor])
                    old = rescalings.get(region.name) or Rescaling(np.ones(region.channels, np.float32))
                    rescalings[region.name] = replace(old, shifts={**old.shifts, tensor: amount})
                    self.late_shifts |= dict.fromkeys(readers, amount)
        return rescalings

    def _place(self, ranges: Mapping[str, float], float_layers: Mapping[str, str]) -> Placement:
        unranged = {
            name: "has no range" for name in map(name_of, all_values(self.model)) if name not in ranges
        }
        float_tensors = unranged | dict(self.scheme.float_tensors)
        return place(
            self.model,
            self.scheme.keep_float,
            float_layers=float_layers,
            float_tensors=float_tensors,
            fp8=self.grid is FP8,
        )

    def _weights_of(self, layers: list[Layer]) -> dict[str, QuantizedWeight]:
        grid, tuned = self.grid, self.scheme.tuned
        missing = [layer for layer in layers if layer.name not in self._weights]
        self._weights |= round_layers(
            self.model, [layer for layer in missing if layer.name not in tuned], grid
        )
        for layer in missing:
            if layer.name in tuned:
                scales = weight_scales(layer.peaks(self._nodes[layer.name]), grid, nearest=True)
                self._weights[layer.name] = QuantizedWeight(tuned[layer.name].codes, scales)
        return self._weights


def _clips(model: ir.Model) -> set[str]:
    return {name_of(node) for node in model.graph if node.op_type == "Clip"}


@dataclass(frozen=True)
class Narrowed:
    fp32_nodes: dict[str, str]  # The reason, by name.
    factors: dict[str, float]  # By matrix product: what brings its values into FP16's range.


def narrow_to_fp16(model: ir.Model, peaks: Mapping[str, float], fp16_unsafe: Mapping[str, str]) -> Narrowed:
    """Convert in place. `fp16_unsafe` gives the reasons for which nodes stay FP32 beyond the rules."""
    if is_fp16(model):
        return Narrowed({}, {})
    factored = factor_products(model, peaks)
    fp32_nodes = settle_fp32_nodes(model, factored.peaks, fp16_unsafe)
    convert_to_fp16(model, fp32_nodes)
    return Narrowed(fp32_nodes, factored.factors)
