"""Write the graphs of one precision, measure the one that gets built, and apply the gate."""

from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from calibrant.errors import CalibrantError
from calibrant.jobs.steps import CALIBRATE_QUEUE, Outcome
from calibrant.record import Problem
from calibrant_workers.graph.files import load_model, save_model
from calibrant_workers.quantization.fp16 import fp32_products
from calibrant_workers.quantization.layers import find_layers
from calibrant_workers.quantization.probing import Findings
from calibrant_workers.quantization.scheme import Quantizer, fp16_graph
from calibrant_workers.search.account import Account
from calibrant_workers.search.progress import Progress
from calibrant_workers.search.ranges_file import describe_ranges
from calibrant_workers.search.recipe import Recipe
from calibrant_workers.search.trials import can_split
from calibrant_workers.search.verdict import Verdict, judge, unmeasured
from calibrant_workers.stages import build
from calibrant_workers.stages.state import BuildableGraph, JobState
from calibrant_workers.stages.task import Task
from calibrant_workers.stats.record import load_statistics


@dataclass(frozen=True)
class _Written:
    paths: list[Path]  # The last is what gets built.
    verdict: Verdict
    fp32_products: list[str]
    account: Account = field(default_factory=Account)
    recipe: Recipe | None = None
    quantizer: Quantizer | None = None


def run(task: Task) -> Outcome:
    state, progress = JobState.of(task), Progress.of(task)
    findings = task.load(state.findings, Findings) if state.findings else Findings()
    written = (_quantized if progress.best else _float)(task, state, progress, findings)
    state = _record(task, state, progress, written)
    if task.spec.precisions - set(state.graphs):
        return Outcome(then=state.step(task, "search", CALIBRATE_QUEUE))
    return build.schedule(task, state)


def _float(task: Task, state: JobState, progress: Progress, findings: Findings) -> _Written:
    """A graph that gets no new Q/DQ."""
    plan, precision = state.plan, progress.precision
    model, fp32_nodes = load_model(task.fetch_model(plan.model)), dict[str, str]()
    if precision == "fp16" and not plan.already_quantized:
        model, fp32_nodes = fp16_graph(model, findings.peaks)
    names = [precision, f"{precision}-fp16"] if precision in ("int8", "fp8") else [precision]
    paths = [_save(task, model, name) for name in names]
    if plan.already_quantized:
        verdict = unmeasured(
            precision, "it came with its Q/DQ, so there is no float model to compare it with"
        )
    else:
        verdict = judge(task, state, precision, paths[-1], "all")
    return _Written(paths, verdict, fp32_products(model), Account(fp32_nodes=fp32_nodes))


def _quantized(task: Task, state: JobState, progress: Progress, findings: Findings) -> _Written:
    assert progress.best is not None
    recipe, precision = task.load(progress.best, Recipe), progress.precision
    quantizer = recipe.quantizer(task, state)
    placement = quantizer.placement
    if not placement.layers:
        causes = [f'"{name}": {reason}' for name, reason in list(placement.float_layers.items())[:3]]
        cause = "; ".join(causes) or "the model has no convolution or matrix product with weights"
        raise CalibrantError(
            "nothing_to_quantize", f"no layer would run in {precision.upper()} ({cause}); use precision fp16"
        )
    built, fp32_nodes = quantizer.fp16_graph(findings.peaks)
    paths = [_save(task, quantizer.graph(), precision), _save(task, built, f"{precision}-fp16")]
    apart = bool(progress.trials) and can_split(state)
    verdict = judge(task, state, precision, paths[-1], "reporting" if apart else "all")
    work = findings.multiply_adds
    share = (
        sum(work[layer.name] for layer in placement.layers) / sum(work.values())
        if any(work.values())
        else None
    )
    quality = verdict.quality.model_copy(
        update={
            "method": recipe.label,
            "chosen_on_same_samples": bool(progress.trials) and not apart,
            "layers": len(find_layers(quantizer.model)),
            "quantized_layers": len(placement.layers),
            "quantized_share": share and round(share, 4),
        }
    )
    account = Account(
        trials=progress.trials,
        chosen=recipe.label,
        float_layers=placement.float_layers,
        fp32_nodes=fp32_nodes,
    )
    verdict = Verdict(quality, verdict.misses, verdict.warnings)
    return _Written(paths, verdict, fp32_products(built), account, recipe, quantizer)


def _save(task: Task, model: ir.Model, precision: str) -> Path:
    path = task.scratch / f"model.{precision}.onnx"
    save_model(model, path)
    task.progress(0)
    return path


def _record(task: Task, state: JobState, progress: Progress, written: _Written) -> JobState:
    verdict, precision = written.verdict, progress.precision
    models = [task.save_model(path) for path in written.paths]
    graph = BuildableGraph(model=models[-1], quality=verdict.quality, fp32_products=written.fp32_products)
    state = state.warn(*verdict.warnings).replace(graphs=state.graphs | {precision: graph})
    artifacts = dict(state.artifacts)
    if verdict.misses:
        problem = Problem(
            code="quality_gate", message=f"the {precision} model misses the gate: {'; '.join(verdict.misses)}"
        )
        all_missed = all(
            p in state.graphs and state.graphs[p].quality.passed is False for p in task.spec.precisions
        )
        state = state.replace(error=problem) if all_missed else state.warn(problem)
    else:
        artifacts |= {name: file for model in models for name, file in model.files.items()}
    if "ranges.json" not in artifacts and (written.recipe or state.plan.observed):
        statistics = (
            load_statistics(task.store.read(state.calibrations[0].statistics.key))
            if state.calibrations
            else {}
        )
        named = "max" if task.spec.method == "auto" else task.spec.method
        ranges = describe_ranges(
            statistics, written.recipe.method if written.recipe else named, written.recipe, written.quantizer
        )
        artifacts["ranges.json"] = task.save("ranges.json", ranges.model_dump_json(indent=1).encode())
    return state.replace(
        artifacts=artifacts, account=state.account or task.save("account.json", written.account)
    )
