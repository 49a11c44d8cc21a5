"""Write the graph again for each kind of builder that fuses another form better, and gate each of them."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from calibrant.hardware.targets import Runtime, incompatibility
from calibrant.manifest import QualityReport
from calibrant.spec.engines import request_engines
from calibrant_workers.evaluation.probing import Findings
from calibrant_workers.graph.files import save_model
from calibrant_workers.graph.profiles import growth, resolve_profiles
from calibrant_workers.pipeline.affordable_pairs import affordable
from calibrant_workers.pipeline.graphs import with_counts
from calibrant_workers.pipeline.measuring import measure
from calibrant_workers.pipeline.recipes import float_model
from calibrant_workers.pipeline.state import BuildableGraph, FlowState
from calibrant_workers.pipeline.task import Task
from calibrant_workers.quantization.algorithms.regions import Region
from calibrant_workers.quantization.attention import Attention
from calibrant_workers.quantization.attention_blocks import find_blocks
from calibrant_workers.quantization.forms import Form, form_for, without_attention
from calibrant_workers.quantization.fp16 import fp32_products
from calibrant_workers.quantization.fp32_nodes import is_outside_fp16
from calibrant_workers.quantization.lone_factors import offset_lone_factors
from calibrant_workers.quantization.optional_pairs import OptionalPairs, around_convolutions, follows
from calibrant_workers.quantization.placement import matching
from calibrant_workers.quantization.rewriter import name_of, nodes_by_name
from calibrant_workers.quantization.scheme import Quantizer, Scheme
from calibrant_workers.search.recipe import Recipe
from calibrant_workers.search.tuned_file import load_tuned
from calibrant_workers.search.variants import UNSMOOTHED, TuneResult

_USUAL_CAPABILITY = 86
_UNSMOOTHING_DB = 1.0
_MISJUDGED_DB = 3.0  # Under the standard graph's confidence interval. The pairs were chosen to cost far less.


@dataclass(frozen=True)
class Changes:
    """What a form changes in this model. Forms that change the same share a graph."""

    float_layers: tuple[tuple[str, str], ...]
    scaled_after: tuple[str, ...]
    attention: Runtime | None
    classic_convolutions: bool


def run(task: Task, state: FlowState) -> FlowState:
    adapter = Adapter(task, state)
    precision, written, forms = adapter.recipe.precision, dict[Changes, BuildableGraph | None](), {}
    for form in _forms(task, adapter.recipe):
        changes = adapter.changes(form)
        for name, each in (
            (form.name, changes),
            (without_attention(form.name), replace(changes, attention=None)),
        ):
            if each not in written:
                written[each] = adapter.write(name, each)
            if graph := written[each]:
                forms[name] = graph
            if not (graph and graph.attention):
                break
    return state.replace(
        to_adapt=None,
        graphs=state.graphs | {precision: state.graphs[precision].replace(forms=forms)},
        artifacts=state.artifacts
        | {name: file for each in forms.values() for name, file in each.model.files.items()},
    )


def _forms(task: Task, recipe: Recipe) -> list[Form]:
    """A job with no target writes the form that a later `job://` is likeliest to want."""
    runtime = task.spec.runtime or task.settings.default_runtime
    wanted = [
        (each.runtime, each.capability, each.version)
        for each in request_engines(task.spec, runtime)
        if recipe.precision in each.candidates
        and not incompatibility(each.runtime, each.capability, each.version)
    ]
    forms = {
        form_for(*each, recipe.precision)
        for each in (wanted if task.spec.targets else [(runtime, _USUAL_CAPABILITY, None)])
    }
    return sorted(forms, key=lambda form: form.name)


def _chance_db(quality: QualityReport) -> float:
    """A few hard samples hold most of a classifier's error, so its figure may be high by luck."""
    interval = quality.intervals.get("sqnr_db")
    return (quality.sqnr_db or 0) - interval[0] if interval else 0


class Adapter:
    def __init__(self, task: Task, state: FlowState) -> None:
        assert state.to_adapt is not None
        self._task, self._state, self._request = task, state, state.to_adapt
        self.recipe = task.load(self._request.recipe, Recipe)
        self._standard = state.graphs[self.recipe.precision]
        self._model = float_model(task, state)
        self._scheme = self.recipe.scheme(map(task.fetch, self.recipe.tuned), task.spec.keep_float)
        self._quantizer = Quantizer(self._model, self._scheme)
        # A form may smooth less than the standard graph, so a tensor may have either peak.
        findings = task.load(self._request.findings, Findings)
        plain = task.load(state.findings, Findings).peaks if state.findings else {}
        peaks = plain | {name: max(peak, plain.get(name, 0)) for name, peak in findings.peaks.items()}
        self._findings = findings.replace(peaks=peaks)

    def changes(self, form: Form) -> Changes:
        layers = self._quantizer.placement.layers
        reasons = {layer.name: why for layer in layers if (why := form.float_reason(layer))}
        kept, nodes = (
            [layer for layer in layers if layer.name not in reasons],
            nodes_by_name(self._quantizer.model),
        )
        return Changes(
            tuple(reasons.items()),
            tuple(layer.name for layer in kept if form.scales_after(layer, nodes[layer.name])),
            form.runtime if form.fuses_attention and self._attention(self._quantizer, form.runtime) else None,
            form.runtime == "tensorrt"
            and self.recipe.precision == "int8"
            and any(layer.op == "Conv" for layer in kept),
        )

    def write(self, name: str, changes: Changes) -> BuildableGraph | None:
        """The boldest graph that holds, or None where that is the standard one."""
        task, standard = self._task, self._standard.quality
        path = task.scratch / f"model.{standard.precision}-fp16.{name}.onnx"
        for quantizer, pairs, most_db in self._attempts(changes):
            model = quantizer.with_pairs(pairs).fp16_graph(self._findings.peaks, self._findings.fragile)[0]
            if changes.classic_convolutions:
                offset_lone_factors(model)
            save_model(model, path)
            verdict, _ = measure(
                task, self._state, standard.precision, path, was_chosen=self._request.was_chosen
            )
            loss = (standard.sqnr_db or 0) - (verdict.quality.sqnr_db or 0)
            if not verdict.missed and loss <= most_db:
                return BuildableGraph(
                    model=task.save_model(path),
                    quality=with_counts(verdict.quality, self.recipe, quantizer, self._findings),
                    fp32_products=fp32_products(model),
                    attention=sum(isinstance(each, Attention) for each in pairs),
                    float_layers=dict(changes.float_layers),
                )
            why = "; ".join(verdict.misses) or f"it loses {loss:.1f} dB"
            task.log(f"a graph for {name} with {len(pairs)} optional groups of pairs is given up: {why}")
        return None

    def _attempts(self, changes: Changes) -> Iterator[tuple[Quantizer, list[OptionalPairs], float]]:
        float_layers = {**self._scheme.float_layers, **dict(changes.float_layers)}
        scheme = replace(
            self._scheme,
            float_layers=float_layers,
            pads=self._scheme.pads and not changes.classic_convolutions,  # A Pad would part two fused layers.
            scaled_after=changes.scaled_after,
            centres_in_fp32=changes.attention == "tensorrt-rtx",
        )
        is_alike = (float_layers, scheme.pads) == (self._scheme.float_layers, self._scheme.pads)
        quantizer = self._quantizer.writing(scheme) if is_alike else Quantizer(self._model, scheme)
        groups = self._attention(quantizer, changes.attention) if changes.attention else []
        if changes.classic_convolutions:
            groups += self._allowed(quantizer, around_convolutions(quantizer.model, quantizer.placement))
        pairs = affordable(self._task, self._state, quantizer, groups)
        if changes.classic_convolutions and (regions := self._unfused(quantizer)):
            yield Quantizer(self._model, self._unsmoothed(scheme, regions)), pairs, _UNSMOOTHING_DB
        if pairs:
            yield quantizer, pairs, _MISJUDGED_DB + _chance_db(self._standard.quality)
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
        plan, spans = self._state.plan, self._state.spans
        profiles = resolve_profiles(plan.profiles, plan.inputs, spans) if spans else []
        longer, pins = growth(profiles, self._state.data_spans), runtime == "tensorrt-rtx"
        return self._allowed(quantizer, [Attention(each, longer, pins_layout=pins) for each in alone])

    def _allowed(self, quantizer: Quantizer, groups: list[OptionalPairs]) -> list[OptionalPairs]:
        """Not on a node that the user keeps in float, or that FP16 cannot hold as it is."""
        nodes, peaks = nodes_by_name(quantizer.model), self._findings.peaks
        barred = {*matching(self._model.graph, self._task.spec.keep_float), *self._findings.fragile}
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
        task, request, names = self._task, self._request, {region.name for region in regions}
        statistics = task.statistics(self._state.calibration)
        plain = Recipe.from_statistics(
            "int8", request.plain_method, {name: statistics[name] for name in names}
        )
        parts = [task.load(each, TuneResult).parts.get(UNSMOOTHED) for each in request.tuned]
        unsmoothed = load_tuned((task.fetch(part.file) for part in parts if part), scheme.grid).layers
        readers = {layer.name for region in regions for layer in region.readers}
        return replace(
            scheme,
            ranges={**scheme.ranges, **plain.ranges},
            rescalings={name: each for name, each in scheme.rescalings.items() if name not in names},
            tuned={name: each for name, each in scheme.tuned.items() if name not in readers}
            | {name: each for name, each in unsmoothed.items() if name in readers},
        )
