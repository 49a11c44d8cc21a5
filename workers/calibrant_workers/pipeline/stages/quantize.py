"""Write the graphs of one precision and apply the gate, or ask for recovery after a first miss."""

from calibrant.errors import CalibrantError
from calibrant.record import Problem
from calibrant_workers.evaluation.fp16_error import HARMLESS_LOSS_DB
from calibrant_workers.evaluation.probing import Findings
from calibrant_workers.pipeline.fp16_findings import with_fragile_nodes, with_peaks
from calibrant_workers.pipeline.graphs import Written, write_quantized, write_unquantized
from calibrant_workers.pipeline.recipes import best_recipe, quantizer_for
from calibrant_workers.pipeline.state import AdaptRequest, BuildableGraph, FlowState, Heat, RankRequest
from calibrant_workers.pipeline.task import Task
from calibrant_workers.search.progress import Progress, Trial
from calibrant_workers.search.recovery import LEAST_RANKING_SAMPLES, RANKING_SAMPLES
from calibrant_workers.thread_pool import side_by_side

_BLAMED_LAYERS = 3
_WORTH_FP32_DB = 3  # Less is chance, and an FP32 result is twice the bytes.


def run(task: Task, state: FlowState) -> FlowState:
    try:
        written, found = _write(task, state)
    except CalibrantError as error:
        if (
            error.code != "nothing_to_quantize"
            or state.waiting_precisions[0] in task.spec.required_precisions
        ):
            raise
        return _passed_over(state)
    if rivals := state.search.rivals(written.choosing_db):
        task.log(f"FP16 leaves the winner {written.choosing_db:.1f} dB: racing again, with FP16")
        return _racing_again(state, rivals)
    findings = task.save("findings.json", found)
    missed, words = written.verdict.missed, "; ".join(written.verdict.misses)
    if missed and state.search.last_resort:
        task.log(f"{words}: keeping more layers in FP16")
        return run(task, state.with_search(best=state.search.last_resort, last_resort=None))
    if missed and state.search.best and state.search.recovery is None:
        task.log(f"{words}: looking for the layers to keep in FP16")
        least = LEAST_RANKING_SAMPLES if all(check.is_sqnr for check in missed) else RANKING_SAMPLES // 2
        request = RankRequest(
            layers=list(written.account.layers), samples=RANKING_SAMPLES, least_samples=least
        )
        keys = list(dict.fromkeys(check.key for check in missed))
        return state.replace(to_rank=request).with_search(findings=findings, missed=keys, recovery=[])
    progress, adapting = state.search, None
    if progress.best and not missed:
        adapting = AdaptRequest(
            recipe=progress.best,
            findings=findings,
            plain_method=progress.plain_method or "max",
            was_chosen=progress.has_chosen,
            tuned=progress.tuned,
            noise=written.noise,
        )
    return _record(task, state, written).replace(search=Progress(), to_adapt=adapting)


def _racing_again(state: FlowState, rivals: list[Trial]) -> FlowState:
    assert state.search.best is not None
    recipes = [*(each.recipe for each in rivals), state.search.best]
    others = [each for each in state.search.trials if each.recipe not in recipes]
    heat = Heat(label=f"{len(recipes)} candidates", recipes=recipes)
    return state.replace(to_evaluate=[heat]).with_search(trials=others, rounds_fp16=True)


def _passed_over(state: FlowState) -> FlowState:
    plan, precision = state.plan, state.waiting_precisions[0]
    not_tried = plan.not_tried | {precision: "no layer can be quantized"}
    plan = plan.replace(
        precisions=[each for each in plan.precisions if each != precision], not_tried=not_tried
    )
    return state.replace(plan=plan, search=Progress())


def _write(task: Task, state: FlowState) -> tuple[Written, Findings]:
    progress = state.search
    quantizer = quantizer_for(task, state, best_recipe(task, state)) if progress.best else None

    def write(findings: Findings) -> tuple[Written, Findings]:
        if quantizer:
            return write_quantized(task, state, quantizer, findings), findings
        return write_unquantized(task, state, findings), findings

    if progress.findings:
        return write(task.load(progress.findings, Findings))
    findings = with_peaks(task, state, quantizer, task.scratch)
    if (least_db := _enough_in_reserve(task, state)) is not None:
        written, _ = write(findings)
        if not written.verdict.missed and (written.verdict.quality.sqnr_db or 0) >= least_db:
            return written, findings
    if progress.best_db is None or progress.rounds_fp16:
        return write(with_fragile_nodes(task, state, quantizer, findings))
    # The search ran without FP16, so its figure tells whether FP16 has done any harm.
    written, last = write(findings)
    db = written.choosing_db or 0
    if quantizer and db < progress.best_db - _WORTH_FP32_DB and (wide := quantizer.centred_convolutions):
        other, last = write(findings.replace(fragile=wide))
        if (other.choosing_db or 0) > db + _WORTH_FP32_DB:
            written, findings, db = other, last, other.choosing_db or 0
    if written.verdict.missed or db < progress.best_db - HARMLESS_LOSS_DB:
        findings = with_fragile_nodes(task, state, quantizer, findings)
    return (written, findings) if findings == last else write(findings)


def _enough_in_reserve(task: Task, state: FlowState) -> float | None:
    """FP16 that only stands in for INT8 has just to beat it, which spares the search for fragile nodes."""
    int8 = state.graphs.get("int8")
    if state.waiting_precisions[0] != "fp16" or not (task.spec.writes_fp16_in_reserve and int8):
        return None
    return (int8.quality.sqnr_db or 0) + _WORTH_FP32_DB if int8.quality.passed else None


def _record(task: Task, state: FlowState, written: Written) -> FlowState:
    verdict, progress, precision = written.verdict, state.search, state.waiting_precisions[0]
    models = side_by_side(task.save_model, written.paths)
    graph = BuildableGraph(model=models[-1], quality=verdict.quality, fp32_products=written.fp32_products)
    state = state.warn(*verdict.warnings).replace(graphs=state.graphs | {precision: graph})
    artifacts = dict(state.artifacts)
    if verdict.misses:
        problem = _missed_gate(task, progress, written)
        state = _without_idle_fallback(task, state) if precision == "int8" else state
        missed = {name for name, each in state.graphs.items() if each.quality.passed is False}
        state = state.replace(error=problem) if missed == {*state.plan.precisions} else state.warn(problem)
    else:
        artifacts |= {name: file for model in models for name, file in model.files.items()}
        if progress.recovery and (kept := best_recipe(task, state).float_layers):
            message = f"to meet the gate, {len(kept)} of the layers stay in FP16; the report names them"
            state = state.warn(Problem(code="layers_kept_float", message=message))
    # The job's own precision comes first, but a quantized one that passed has the most to tell.
    earlier = [
        each.quality for each in state.graphs.values() if each is not graph and each.quality.quantized_layers
    ]
    is_first = not earlier or (not verdict.misses and all(each.passed is False for each in earlier))
    if (progress.best and is_first) or state.account is None:
        state = state.replace(account=task.save("account.json", written.account))
        if written.ranges:
            artifacts["ranges.json"] = task.save(
                "ranges.json", written.ranges.model_dump_json(indent=1).encode()
            )
    return state.replace(artifacts=artifacts)


def _without_idle_fallback(task: Task, state: FlowState) -> FlowState:
    """Where INT8's miss ends the job, the FP16 graph that a default job writes would serve nobody."""
    if task.spec.yields_to_fp16 or not task.spec.writes_fp16_in_reserve:
        return state
    plan = state.plan.replace(
        precisions=[each for each in state.plan.precisions if each != "fp16"],
        not_tried=state.plan.not_tried | {"fp16": "it was not asked for"},
    )
    return state.replace(plan=plan)


def _missed_gate(task: Task, progress: Progress, written: Written) -> Problem:
    message = (
        f"the {written.verdict.quality.precision} model misses the gate: {'; '.join(written.verdict.misses)}"
    )
    if not task.spec.quality.sets_limit:
        message += ". Those are the default limits, and any of your own, such as --min-sqnr-db, replaces them"
    if progress.sensitivity:
        worst = list(progress.sensitivity.items())[:_BLAMED_LAYERS]
        blamed = ", ".join(f'"{name}" ({db:.1f} dB)' for name, db in worst)
        message += (
            f". That is the best reached with {task.spec.quality.min_quantized_share:.0%} or more of the "
            f"multiply-adds quantized; the layers that cost most on their own are {blamed}. "
            "Lower the gate or quality.min_quantized_share, or use precision fp16"
        )
    return Problem(code="quality_gate", message=message)
