"""The graph that gets built: in FP16 around any Q/DQ, but for the nodes that FP16 would harm."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from calibrant.errors import CalibrantError
from calibrant.hardware.targets import Precision
from calibrant.manifest import QualityReport
from calibrant_workers.evaluation import fp16_error
from calibrant_workers.evaluation.batches import DEFAULT_BYTES, take
from calibrant_workers.evaluation.changes import MostChanged
from calibrant_workers.evaluation.gate import Verdict
from calibrant_workers.evaluation.probing import Probe
from calibrant_workers.graph.rewrites.branch_layers import restore_branches
from calibrant_workers.quantization.activation_profile import ActivationProfile
from calibrant_workers.quantization.fp16 import is_fp16
from calibrant_workers.quantization.given_pairs import narrow_around_pairs
from calibrant_workers.quantization.placement import Placement
from calibrant_workers.quantization.scheme import Quantizer, narrow_to_fp16
from calibrant_workers.quantization.thresholds import Thresholds
from calibrant_workers.search.bench import Bench, step
from calibrant_workers.search.measuring import ChoosingNoise, measure
from calibrant_workers.search.recipe import Candidate, Recipe


@dataclass(frozen=True)
class Graph:
    model: ir.Model
    verdict: Verdict
    changed: MostChanged
    profile: ActivationProfile
    fp32_nodes: dict[str, str]  # The reason, by name.
    candidate: Candidate | None = None  # None if it got no new Q/DQ.
    typical_db: float = 0  # On the samples that choose.
    noise: Sequence[list[float]] = ()  # Its NoisePowers, after each of the first of those batches.


def to_fp16(bench: Bench, best: Candidate) -> Graph:
    """The search ran without FP16, so its figure tells whether FP16 has done any harm."""
    quantizer, profile = best.quantizer, _with_peaks(bench, best.quantizer)
    _require_layers(quantizer.placement, best.recipe.precision)
    if best.trial is None or not best.trial.quality.measured:
        return quantized_graph(bench, best, _with_fp16_unsafe(bench, quantizer.unshifted(), profile, None))
    graph, searched_db = quantized_graph(bench, best, profile), best.trial.typical_db
    if graph.typical_db < searched_db - Thresholds.fp16_chance_db and (
        wide := quantizer.centred_convolutions
    ):
        other = quantized_graph(bench, best, profile.replace(wide_layers=wide))
        graph = other if other.typical_db > graph.typical_db + Thresholds.fp16_chance_db else graph
    if graph.verdict.missed or graph.typical_db < searched_db - Thresholds.fp16_harmless_loss_db:
        profile = _with_fp16_unsafe(bench, quantizer.unshifted(), graph.profile, searched_db)
        graph = graph if profile == graph.profile else quantized_graph(bench, best, profile)
    return graph


@step("measure")
def quantized_graph(bench: Bench, best: Candidate, profile: ActivationProfile) -> Graph:
    model, fp32_nodes = best.quantizer.fp16_graph(profile)
    noise = ChoosingNoise(bench)
    verdict, changed, typical_db = measure(bench, best.recipe.precision, model, noise.add)
    verdict = replace(verdict, quality=with_counts(verdict.quality, best.recipe, best.quantizer, profile))
    return Graph(model, verdict, changed, profile, fp32_nodes, best, typical_db, noise.powers)


def with_counts(
    quality: QualityReport, recipe: Recipe, quantizer: Quantizer, profile: ActivationProfile
) -> QualityReport:
    work, layers = profile.multiply_adds, quantizer.placement.layers
    quantized_work = sum(work.get(layer.name, 0) for layer in layers)
    return quality.replace(
        method=recipe.label,
        layers=len(layers) + len(quantizer.placement.float_layers),
        quantized_layers=len(layers),
        quantized_share=round(quantized_work / profile.all_multiply_adds, 4) if quantized_work else None,
    )


def without_new_qdq(bench: Bench, precision: Precision, stands_in_for: Graph | None = None) -> Graph:
    """FP16 that only stands in for INT8 has just to beat it, which few samples show."""
    if precision != "fp16" or bench.has_own_qdq:
        return _unquantized(bench, precision, bench.profile)
    if stands_in_for and stands_in_for.verdict.quality.passed and bench.evaluation:
        names, unsafe = {node.name for node in bench.model.graph}, stands_in_for.profile.fp16_unsafe
        profile = bench.profile.replace(fp16_unsafe={name: unsafe[name] for name in unsafe if name in names})
        # A few samples may lack the hard ones, and an engine is to be held against this figure.
        needs_all = bench.spec.quality.sets_limit or bench.spec.targets
        few = bench.evaluation if needs_all else bench.evaluation.first(Thresholds.fp16_samples)
        graph = _unquantized(replace(bench, evaluation=few), precision, profile)
        lead = graph.typical_db - stands_in_for.typical_db
        if not graph.verdict.missed and lead >= Thresholds.fp16_chance_db:
            return graph
    return _unquantized(bench, precision, _with_fp16_unsafe(bench, bench.model, bench.profile, None))


@step("measure")
def _unquantized(bench: Bench, precision: Precision, profile: ActivationProfile) -> Graph:
    def gated(model: ir.Model, fp32_nodes: dict[str, str]) -> Graph:
        restore_branches(model)
        verdict, changed, typical_db = measure(bench, precision, model)
        return Graph(model, verdict, changed, profile, fp32_nodes, typical_db=typical_db)

    model = bench.model.clone()
    if precision in ("int8", "fp8") and not is_fp16(model):
        restore_branches(model)
        if not (graph := gated(model, narrow_around_pairs(model, profile.peaks))).verdict.missed:
            return graph
        bench.monitor.log(
            f"with the rest in FP16, {'; '.join(graph.verdict.misses)}: trying the model as it came"
        )
    elif precision == "fp16" and not bench.has_own_qdq:
        return gated(model, narrow_to_fp16(model, profile.peaks, profile.fp16_unsafe).fp32_nodes)
    return gated(bench.model.clone(), {})


@step("measure")
def _with_peaks(bench: Bench, quantizer: Quantizer) -> ActivationProfile:
    """Smoothing changes the activations, so they are measured again if it may have moved one too far."""
    if bench.evaluation is None or quantizer.stays_in_fp16(bench.profile.peaks):
        return bench.profile
    with tempfile.TemporaryDirectory(dir=bench.scratch) as folder:
        probe = Probe(quantizer.model, bench.settings, Path(folder))
        for _ in probe.run(bench.evaluation):
            pass
    return probe.profile


@step("fp16")
def _with_fp16_unsafe(
    bench: Bench, model: ir.Model, profile: ActivationProfile, quantized_db: float | None
) -> ActivationProfile:
    if bench.evaluation is None or is_fp16(model):
        return profile
    batches = list(take(bench.samples.choosing(), Thresholds.fp16_samples, DEFAULT_BYTES))
    signature, limits = bench.metric_config.signature, bench.metric_config.limits
    trial = fp16_error.Fp16Trial(
        batches, signature, limits, bench.settings, bench.scratch, bench.monitor.progress
    )
    wanted_db = fp16_error.wanted_db(limits, quantized_db)
    return profile.replace(fp16_unsafe=trial.unsafe_nodes(model, profile.peaks, wanted_db))


def _require_layers(placement: Placement, precision: str) -> None:
    if not placement.layers:
        causes = [f'"{name}": {reason}' for name, reason in list(placement.float_layers.items())[:3]]
        cause = "; ".join(causes) or "the model has no convolution or matrix product with weights"
        raise CalibrantError(
            "nothing_to_quantize", f"no layer would run in {precision.upper()} ({cause}); use precision fp16"
        )
