"""Writing the graphs of one precision, and measuring the one that gets built."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from calibrant.artifacts.ranges import Ranges
from calibrant.errors import CalibrantError
from calibrant.manifest import QualityReport
from calibrant.record import Problem
from calibrant_workers.evaluation.gate import Verdict
from calibrant_workers.evaluation.probing import Findings
from calibrant_workers.graph.files import load_model, save_model
from calibrant_workers.graph.rewrites.branch_layers import idle_nodes, restore_branches
from calibrant_workers.pipeline.measuring import measure
from calibrant_workers.pipeline.recipes import best_recipe
from calibrant_workers.pipeline.standard_noise import StandardNoise
from calibrant_workers.pipeline.state import FlowState
from calibrant_workers.pipeline.task import Task
from calibrant_workers.quantization.fp16 import fp32_products, is_fp16
from calibrant_workers.quantization.given_pairs import narrow_around_pairs
from calibrant_workers.quantization.layers import find_layer
from calibrant_workers.quantization.placement import Placement
from calibrant_workers.quantization.scheme import Quantizer, narrow_to_fp16
from calibrant_workers.search.account import Account
from calibrant_workers.search.ranges_file import describe_quantized, describe_statistics
from calibrant_workers.search.recipe import Recipe
from calibrant_workers.stats.histogram import Statistics
from calibrant_workers.thread_pool import side_by_side
from calibrant_workers.wording import listing


@dataclass(frozen=True)
class Written:
    paths: list[Path]  # The last is what gets built.
    verdict: Verdict
    fp32_products: list[str]
    account: Account
    ranges: Ranges | None
    choosing_db: float | None = None  # On the samples that the search ran on.
    noise: list[list[float]] = field(default_factory=list)


def write_unquantized(task: Task, state: FlowState, findings: Findings) -> Written:
    """A graph that gets no new Q/DQ."""
    plan, precision = state.plan, state.waiting_precisions[0]
    model, fp32_nodes = load_model(task.fetch_model(plan.model)), {}
    paths, name = [], str(precision)
    if precision in ("int8", "fp8"):
        paths, name = [_save(task, model, precision)], f"{precision}-fp16"
    built = model.clone()
    if paths and not is_fp16(model):
        fp32_nodes = narrow_around_pairs(built, findings.peaks)
    elif precision == "fp16" and not plan.already_quantized:
        fp32_nodes = narrow_to_fp16(built, findings.peaks, findings.fragile).fp32_nodes
    path = _save(task, built, name)
    verdict, changed = measure(task, state, precision, path, was_chosen=False)
    if paths and verdict.missed:
        task.log(f"with the rest in FP16, {'; '.join(verdict.misses)}: trying the model as it came")
        built, fp32_nodes = model, {}
        verdict, changed = measure(task, state, precision, _save(task, built, name), was_chosen=False)
    method = "max" if task.spec.method == "auto" else task.spec.method
    ranges = (
        describe_statistics(_in_graph_order(task, state), method, "int8")  # What the exports are for.
        if plan.observed and state.calibration
        else None
    )
    account = Account(fp32_nodes=fp32_nodes, changed=changed)
    return Written([*paths, path], verdict, fp32_products(built), account, ranges)


def write_quantized(task: Task, state: FlowState, quantizer: Quantizer, findings: Findings) -> Written:
    progress, recipe = state.search, best_recipe(task, state)
    placement, precision = quantizer.placement, recipe.precision
    _require_layers(placement, precision)
    built, fp32_nodes = quantizer.fp16_graph(findings.peaks, findings.fragile)
    graphs = {precision: quantizer.graph(), f"{precision}-fp16": built}
    paths, noise = (
        side_by_side(lambda name: _save(task, graphs[name], name), graphs),
        StandardNoise(task, state),
    )

    verdict, changed = measure(task, state, precision, paths[-1], progress.has_chosen, noise.add)
    quality = with_counts(verdict.quality, recipe, quantizer, findings)
    original = {new: old for old, new in quantizer.renamed.items()}
    account = Account(
        precision=precision,
        trials=[*progress.trials, *(progress.recovery or [])],
        chosen=progress.best,
        layers={layer.name: original.get(layer.input, layer.input) for layer in placement.layers},
        sensitivity=progress.sensitivity,
        layer_db=recipe.layer_db,
        multiply_adds=findings.multiply_adds,
        float_layers=placement.float_layers,
        fp32_nodes=fp32_nodes,
        renamed=progress.renamed,
        changed=changed,
    )
    ranges = describe_quantized(
        _in_graph_order(task, state), progress.plain_method or recipe.method, recipe, quantizer
    )
    return Written(
        paths,
        replace(verdict, quality=quality, warnings=[*verdict.warnings, *_untried(quantizer.model, findings)]),
        fp32_products(built),
        account,
        ranges,
        noise.comparison.sqnr_db,
        noise.powers,
    )


def with_counts(
    quality: QualityReport, recipe: Recipe, quantizer: Quantizer, findings: Findings
) -> QualityReport:
    work, layers = findings.multiply_adds, quantizer.placement.layers
    quantized_work = sum(work.get(layer.name, 0) for layer in layers)
    return quality.replace(
        method=recipe.label,
        layers=len(layers) + len(quantizer.placement.float_layers),
        quantized_layers=len(layers),
        quantized_share=round(quantized_work / findings.all_multiply_adds, 4) if quantized_work else None,
    )


def _untried(model: ir.Model, findings: Findings) -> list[Problem]:
    layers = [layer.name for layer in map(find_layer, idle_nodes(model.graph, findings.peaks)) if layer]
    message = (
        f"no evaluation sample takes the branch with {listing(layers, 3)}, so the gate says nothing of it; "
        "if production takes it, add such samples to data and eval_data"
    )
    return [Problem(code="branch_not_taken", message=message)] if layers else []


def _in_graph_order(task: Task, state: FlowState) -> Statistics:
    statistics = task.statistics(state.calibration)
    return {name: statistics[name] for name in state.plan.observed if name in statistics}


def _require_layers(placement: Placement, precision: str) -> None:
    if not placement.layers:
        causes = [f'"{name}": {reason}' for name, reason in list(placement.float_layers.items())[:3]]
        cause = "; ".join(causes) or "the model has no convolution or matrix product with weights"
        raise CalibrantError(
            "nothing_to_quantize", f"no layer would run in {precision.upper()} ({cause}); use precision fp16"
        )


def _save(task: Task, model: ir.Model, precision: str) -> Path:
    path = task.scratch / f"model.{precision}.onnx"
    restore_branches(model)
    save_model(model, path)
    task.progress(0)
    return path
