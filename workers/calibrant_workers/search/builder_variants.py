"""Write the graph again for each kind of builder that fuses another form better, and gate each of them."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import onnx_ir as ir

from calibrant.hardware.targets import Runtime, incompatibility
from calibrant.manifest import QualityReport
from calibrant.spec.engines import request_engines
from calibrant_workers.quantization.algorithms.regions import Region
from calibrant_workers.quantization.attention import Attention
from calibrant_workers.quantization.attention_blocks import find_blocks
from calibrant_workers.quantization.fp32_nodes import is_outside_fp16
from calibrant_workers.quantization.lone_factors import offset_lone_factors
from calibrant_workers.quantization.optional_pairs import OptionalPairs, around_convolutions, follows
from calibrant_workers.quantization.placement import matching
from calibrant_workers.quantization.rewriter import name_of, nodes_by_name
from calibrant_workers.quantization.scheme import Quantizer, Scheme
from calibrant_workers.quantization.thresholds import Thresholds
from calibrant_workers.quantization.variants import Variant, variant_for, without_attention
from calibrant_workers.search.bench import Bench, step
from calibrant_workers.search.final_graph import Graph, with_counts
from calibrant_workers.search.measuring import measure
from calibrant_workers.search.optional_qdq import choose_optional_qdq
from calibrant_workers.search.recipe import Recipe
from calibrant_workers.search.tuned_file import load_tuned

_USUAL_CAPABILITY = 86


@dataclass(frozen=True)
class Changes:
    """What a variant changes in this model. Variants that change the same share a graph."""

    float_layers: tuple[tuple[str, str], ...]
    scaled_after: tuple[str, ...]
    attention: Runtime | None
    classic_convolutions: bool


@dataclass(frozen=True)
class VariantGraph:
    name: str  # Of the first variant that it serves.
    model: ir.Model
    quality: QualityReport
    attention: int  # Its quantized attention blocks.
    float_layers: dict[str, str]  # Those that only it leaves in float, with the reason.


@step("adapt")
def builder_variants(bench: Bench, standard: Graph) -> dict[str, VariantGraph]:
    writer, written, variants = VariantWriter(bench, standard), dict[Changes, VariantGraph | None](), {}
    for variant in _wanted(bench, writer.recipe):
        changes = writer.changes(variant)
        for name, each in (
            (variant.name, changes),
            (without_attention(variant.name), replace(changes, attention=None)),
        ):
            if each not in written:
                written[each] = writer.write(name, each)
            if graph := written[each]:
                variants[name] = graph
            if not (graph and graph.attention):
                break
    return variants


def _wanted(bench: Bench, recipe: Recipe) -> list[Variant]:
    """A job with no target writes the variant that a later `job://` is likeliest to want."""
    runtime = bench.spec.runtime or bench.settings.default_runtime
    wanted = [
        (each.runtime, each.capability, each.version)
        for each in request_engines(bench.spec, runtime)
        if recipe.precision in each.candidates
        and not incompatibility(each.runtime, each.capability, each.version)
    ]
    variants = {
        variant_for(*each, recipe.precision)
        for each in (wanted if bench.spec.targets else [(runtime, _USUAL_CAPABILITY, None)])
    }
    return sorted(variants, key=lambda variant: variant.name)


def _chance_db(quality: QualityReport) -> float:
    """A few hard samples hold most of a classifier's error, so its figure may be high by luck."""
    interval = quality.intervals.get("sqnr_db")
    return (quality.sqnr_db or 0) - interval[0] if interval else 0


class VariantWriter:
    def __init__(self, bench: Bench, standard: Graph) -> None:
        assert standard.candidate is not None
        self._bench, self._standard, self._model = bench, standard, bench.model
        self.recipe, self._quantizer = standard.candidate.recipe, standard.candidate.quantizer
        self._scheme = self._quantizer.scheme
        # A variant may smooth less than the standard graph, so a tensor may have either peak.
        profile, plain = standard.profile, bench.profile.peaks
        peaks = plain | {name: max(peak, plain.get(name, 0)) for name, peak in profile.peaks.items()}
        self._profile = profile.replace(peaks=peaks)

    def changes(self, variant: Variant) -> Changes:
        layers = self._quantizer.placement.layers
        reasons = {layer.name: why for layer in layers if (why := variant.float_reason(layer))}
        kept, nodes = (
            [layer for layer in layers if layer.name not in reasons],
            nodes_by_name(self._quantizer.model),
        )
        scaled_after = [layer for layer in kept if variant.scales_after(layer, nodes[layer.name])]
        return Changes(
            tuple(reasons.items()),
            tuple(layer.name for layer in scaled_after if not self._quantizer.needs_bias_first(layer)),
            variant.runtime
            if variant.fuses_attention and self._attention(self._quantizer, variant.runtime)
            else None,
            variant.runtime == "tensorrt"
            and self.recipe.precision == "int8"
            and any(layer.op == "Conv" for layer in kept),
        )

    def write(self, name: str, changes: Changes) -> VariantGraph | None:
        """The boldest graph that holds, or None where that is the standard one."""
        standard, log = self._standard.verdict.quality, self._bench.monitor.log
        for quantizer, pairs, most_db in self._attempts(changes):
            model = quantizer.with_pairs(pairs).fp16_graph(self._profile)[0]
            if changes.classic_convolutions:
                offset_lone_factors(model)
            verdict = measure(self._bench, standard.precision, model).verdict
            loss = (standard.sqnr_db or 0) - (verdict.quality.sqnr_db or 0)
            if not verdict.missed and loss <= most_db:
                quality = with_counts(verdict.quality, self.recipe, quantizer, self._profile)
                blocks = sum(isinstance(each, Attention) for each in pairs)
                return VariantGraph(name, model, quality, blocks, dict(changes.float_layers))
            why = "; ".join(verdict.misses) or f"it loses {loss:.1f} dB"
            log(f"a graph for {name} with {len(pairs)} optional groups of pairs is given up: {why}")
        return None

    def _attempts(self, changes: Changes) -> Iterator[tuple[Quantizer, list[OptionalPairs], float]]:
        float_layers = {**self._scheme.float_layers, **dict(changes.float_layers)}
        scheme = replace(
            self._scheme,
            float_layers=float_layers,
            pads=self._scheme.pads and not changes.classic_convolutions,  # A Pad would part two fused layers.
            pools=not changes.classic_convolutions,  # Without its ReLU, a pooled convolution is half as fast.
            scaled_after=changes.scaled_after,
            centres_in_fp32=changes.attention == "tensorrt-rtx",
        )
        shifts_less = changes.classic_convolutions and self._quantizer.late_shifts
        is_alike = float_layers == self._scheme.float_layers and not shifts_less
        quantizer = self._quantizer.writing(scheme) if is_alike else Quantizer(self._model, scheme)
        groups = self._attention(quantizer, changes.attention) if changes.attention else []
        if changes.classic_convolutions:
            groups += self._allowed(quantizer, around_convolutions(quantizer.model, quantizer.placement))
        pairs = choose_optional_qdq(self._bench, quantizer, groups, self._standard.noise)
        if changes.classic_convolutions and (regions := self._unfused(quantizer)):
            yield Quantizer(self._model, self._unsmoothed(scheme, regions)), pairs, Thresholds.unsmoothing_db
        if pairs:
            yield quantizer, pairs, Thresholds.misjudged_db + _chance_db(self._standard.verdict.quality)
        has_factors = changes.classic_convolutions and not all(each.folds for each in quantizer.regions)
        if changes.scaled_after or has_factors or not is_alike:
            yield quantizer, [], math.inf

    def _attention(self, quantizer: Quantizer, runtime: Runtime) -> list[OptionalPairs]:
        """Not blocks that share an operand, since a tensor has one scale."""
        blocks = find_blocks(quantizer.model, quantizer.placement.layers)
        uses = Counter(
            [*quantizer.placement.tensors, *(edge.tensor for each in blocks for edge in each.edges)]
        )
        alone = [each for each in blocks if all(uses[edge.tensor] == 1 for edge in each.edges)]
        longer, pins = self._bench.growth, runtime == "tensorrt-rtx"
        return self._allowed(quantizer, [Attention(each, longer, pins_layout=pins) for each in alone])

    def _allowed(self, quantizer: Quantizer, groups: list[OptionalPairs]) -> list[OptionalPairs]:
        """Not on a node that the user keeps in float, or that FP16 cannot hold as it is."""
        nodes, peaks = nodes_by_name(quantizer.model), self._profile.peaks
        barred = {*matching(self._model.graph, self._bench.spec.keep_float), *self._profile.fp16_unsafe}
        barred |= self._profile.wide_layers.keys()
        barred |= {
            name
            for name, node in nodes.items()
            if any(
                value and is_outside_fp16(peaks.get(name_of(value), 1))
                for value in (*node.inputs, *node.outputs)
            )
        }
        return [group for group in groups if not any(edge.node in barred for edge in group.edges)]

    def _unfused(self, quantizer: Quantizer) -> list[Region]:
        """Smoothing whose Mul would part a convolution and its activation from the next pair."""
        nodes = nodes_by_name(self._model)
        convolutions = {layer.name for layer in quantizer.placement.layers if layer.op == "Conv"}
        unfolded = [(region, region.readers[0]) for region in quantizer.regions if not region.folds]
        return [
            each
            for each, first in unfolded
            if follows(nodes[first.name].inputs[first.input_index], convolutions)
        ]

    def _unsmoothed(self, scheme: Scheme, regions: list[Region]) -> Scheme:
        calibration, notes, names = (
            self._bench.calibration,
            self._bench.notes,
            {each.name for each in regions},
        )
        assert calibration is not None
        statistics = {name: calibration.statistics[name] for name in names}
        plain = Recipe.from_statistics("int8", self.recipe.method, statistics)
        unsmoothed = load_tuned(notes.unsmoothed, scheme.format.weights).layers
        readers = {layer.name for region in regions for layer in region.readers}
        return replace(
            scheme,
            ranges={**scheme.ranges, **plain.ranges},
            rescalings={name: each for name, each in scheme.rescalings.items() if name not in names},
            tuned={name: each for name, each in scheme.tuned.items() if name not in readers}
            | {name: each for name, each in unsmoothed.items() if name in readers},
        )
