"""Storing what the search found for one precision, with what its verdict has to own up to."""

from collections.abc import Iterator

import onnx_ir as ir

from calibrant.artifacts.ranges import Ranges
from calibrant.hardware.targets import QUANTIZED
from calibrant.manifest import QualityReport
from calibrant.record import Problem, Record, StoredFile
from calibrant_workers.evaluation.gate import nothing_counted
from calibrant_workers.graph.files import save_model
from calibrant_workers.graph.rewrites.branch_layers import idle_nodes, restore_branches
from calibrant_workers.pipeline.state import BuildableGraph, FlowState
from calibrant_workers.pipeline.task import StoredModel, Task
from calibrant_workers.quantization.fp16 import fp32_products
from calibrant_workers.quantization.grids import FORMATS
from calibrant_workers.quantization.layers import find_layer
from calibrant_workers.report.search_record import record_search
from calibrant_workers.search.bench import Bench
from calibrant_workers.search.final_graph import Graph
from calibrant_workers.search.optimize import Result
from calibrant_workers.search.ranges_file import describe_quantized, describe_statistics
from calibrant_workers.stats.record import dump_statistics
from calibrant_workers.thread_pool import side_by_side
from calibrant_workers.wording import listing

_BLAMED_LAYERS = 3


class Saved(Record):
    graph: BuildableGraph
    models: dict[str, StoredFile]  # To be published, by path.
    search_record: StoredFile
    ranges: StoredFile | None
    warnings: list[Problem]
    miss: Problem | None


def save_result(task: Task, state: FlowState, bench: Bench, result: Result) -> Saved:
    graph, verdict = result.graph, result.graph.verdict
    precision, has_qdq = verdict.quality.precision, verdict.quality.precision in QUANTIZED
    built = f"{precision}-fp16" if has_qdq else precision
    distinct = {each.name: each for each in result.variants.values()}
    models = {built: graph.model} | {f"{built}.{name}": each.model for name, each in distinct.items()}
    if has_qdq and FORMATS[precision].activations and not verdict.missed:  # No builder fuses INT4 in FP32.
        models[precision] = graph.candidate.quantizer.graph() if graph.candidate else bench.model.clone()
        restore_branches(models[precision])

    def save(name: str) -> StoredModel:
        save_model(models[name], path := task.scratch / f"model.{name}.onnx")
        task.progress(0)
        return task.save_model(path)

    stored = dict(zip(models, side_by_side(save, models), strict=True))

    def buildable(name: str, model: ir.Model, quality: QualityReport) -> BuildableGraph:
        quality = quality.replace(held_out=state.plan.held_out) if bench.evaluation else quality
        return BuildableGraph(model=stored[name], quality=quality, fp32_products=fp32_products(model))

    variants = {
        name: buildable(f"{built}.{each.name}", each.model, each.quality).replace(
            attention=each.attention, float_layers=each.float_layers
        )
        for name, each in result.variants.items()
    }
    smoothed = bench.notes.smoothed
    statistics = task.save(f"smoothed.{precision}.stats", dump_statistics(smoothed)) if smoothed else None
    ranges = _ranges(task, state, bench, result)
    return Saved(
        graph=buildable(built, graph.model, verdict.quality).replace(variants=variants),
        models={}
        if verdict.missed
        else {n: file for each in stored.values() for n, file in each.files.items()},
        search_record=task.save(f"search.{precision}.json", record_search(graph, bench.notes, statistics)),
        ranges=ranges and task.save(f"ranges.{precision}.json", ranges.model_dump_json(indent=1).encode()),
        warnings=[*verdict.warnings, *(_doubts(state, bench, graph) if verdict.quality.passed else ())],
        miss=_missed_gate(task, bench, graph) if verdict.missed else None,
    )


def _ranges(task: Task, state: FlowState, bench: Bench, result: Result) -> Ranges | None:
    found = bench.calibration.statistics if bench.calibration else {}
    statistics = {name: found[name] for name in state.plan.observed if name in found}
    if (best := result.graph.candidate) and result.plain_method:
        return describe_quantized(statistics, result.plain_method, best.recipe, best.quantizer)
    method = "max" if task.spec.method == "auto" else task.spec.method
    return describe_statistics(statistics, method, "int8") if statistics else None  # As exports want them.


def _doubts(state: FlowState, bench: Bench, graph: Graph) -> Iterator[Problem]:
    quality, limits = graph.verdict.quality, bench.metric_config.limits
    lead = f"the {quality.precision} model"
    if state.plan.already_quantized and all(each.against == "float" for each in quality.metrics):
        message = (
            f"{lead} came with its Q/DQ, so it is compared with itself as it came; only labels can show "
            "what its quantization cost"
        )
        yield Problem(code="compared_with_itself", message=message)
    elif near := [
        each.words
        for each in graph.verdict.checks
        if not each.is_sure and (limits.sets_limit or not each.is_sqnr)
    ]:
        message = (
            f"{lead} meets its gate by less than {quality.samples:,} samples can tell: {'; '.join(near)}. "
            "Give more eval_data, and raise quality.samples, to be sure"
        )
        yield Problem(code="gate_within_noise", message=message)
    given = [each for each in state.plan.metrics if not each.implied]
    if missing := [each.spec for each in given if not quality.result_of(each.spec.type, each.output)]:
        yield Problem(code="option_ignored", message=nothing_counted(missing[0]))
    if (best := graph.candidate) is None:
        return
    idle = idle_nodes(best.quantizer.model.graph, graph.profile.peaks)
    if layers := [layer.name for layer in map(find_layer, idle) if layer]:
        message = (
            f"no evaluation sample takes the branch with {listing(layers, 3)}, so the gate says nothing of "
            "it; if production takes it, add such samples to data and eval_data"
        )
        yield Problem(code="branch_not_taken", message=message)
    if bench.notes.recovery and (kept := best.recipe.float_layers):
        wider = best.recipe.format.wider
        message = f"to meet the gate, {len(kept)} of the layers stay in {wider}; the report names them"
        yield Problem(code="layers_kept_float", message=message)


def _missed_gate(task: Task, bench: Bench, graph: Graph) -> Problem:
    message = (
        f"the {graph.verdict.quality.precision} model misses the gate: {'; '.join(graph.verdict.misses)}"
    )
    if not task.spec.quality.sets_limit:
        message += ". Those are the default limits, and any of your own, such as --min-sqnr-db, replaces them"
    if worst := list(bench.notes.sensitivity.items())[:_BLAMED_LAYERS]:
        blamed = ", ".join(f'"{name}" ({db:.1f} dB)' for name, db in worst)
        message += (
            f". That is the best reached with {task.spec.quality.min_quantized_share:.0%} or more of the "
            f"multiply-adds quantized; the layers that cost most on their own are {blamed}. "
            "Lower the gate or quality.min_quantized_share, or use precision fp16"
        )
    return Problem(code="quality_gate", message=message)
