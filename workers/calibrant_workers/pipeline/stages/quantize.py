"""Search for one precision's graphs and gate them. The precisions run side by side."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from calibrant.errors import CalibrantError
from calibrant.hardware.targets import QUANTIZED, Precision
from calibrant.record import Record, StoredFile
from calibrant_workers.pipeline.search_inputs import bench_for
from calibrant_workers.pipeline.search_results import Saved, save_result
from calibrant_workers.pipeline.state import FlowState
from calibrant_workers.pipeline.task import Order, Task
from calibrant_workers.search.bench import Notes
from calibrant_workers.search.final_graph import without_new_qdq
from calibrant_workers.search.optimize import Result, optimize
from calibrant_workers.search.prospects import against_int4


class PrecisionOrder(Order):
    precision: Precision
    fp16_in_reserve: bool = False  # That graph has only to beat this one, so it follows in the same task.


class Quantized(Record):
    saved: dict[Precision, Saved]
    not_tried: dict[Precision, str]
    seconds: dict[str, float]  # By step.


def split(task: Task, state: FlowState) -> list[PrecisionOrder]:
    precisions = state.plan.precisions
    has_reserve = task.spec.writes_fp16_in_reserve and {"int8", "fp16"} <= {*precisions}
    return [
        PrecisionOrder(label=each, precision=each, fp16_in_reserve=has_reserve and each == "int8")
        for each in precisions
        if not (has_reserve and each == "fp16")
    ]


def run(task: Task, state: FlowState, order: PrecisionOrder) -> StoredFile:
    bench, precision = bench_for(task, state), order.precision
    is_optional = precision not in task.spec.required_precisions and not bench.has_own_qdq
    if precision == "int4" and is_optional and (reason := against_int4(bench)):
        return task.save("quantized.json", Quantized(saved={}, not_tried={precision: reason}, seconds={}))
    not_tried: dict[Precision, str] = {}
    results: dict[Precision, Future[Saved]] = {}
    graph = None
    with ThreadPoolExecutor(1) as saver:  # One graph is written and stored while the next is measured.
        try:
            is_searched = precision in QUANTIZED and not bench.has_own_qdq
            result = (
                optimize(bench, precision) if is_searched else Result(without_new_qdq(bench, precision), {})
            )
        except CalibrantError as error:
            if error.code != "nothing_to_quantize" or precision in task.spec.required_precisions:
                raise
            not_tried[precision] = "no layer can be quantized"
        else:
            results[precision], graph = saver.submit(save_result, task, state, bench, result), result.graph
        if order.fp16_in_reserve and graph and graph.verdict.missed and not task.spec.yields_to_fp16:
            not_tried["fp16"] = "it was not asked for"  # The miss ends the job.
        elif order.fp16_in_reserve:
            bench = replace(bench, notes=Notes())
            result = Result(without_new_qdq(bench, "fp16", graph), {})
            results["fp16"] = saver.submit(save_result, task, state, bench, result)
    saved = {name: each.result() for name, each in results.items()}
    return task.save(
        "quantized.json", Quantized(saved=saved, not_tried=not_tried, seconds=bench.monitor.seconds)
    )


def join(task: Task, state: FlowState, results: list[StoredFile]) -> FlowState:
    parts = [task.load(each, Quantized) for each in results]
    found = {precision: each for part in parts for precision, each in part.saved.items()}
    saved = {precision: found[precision] for precision in state.plan.precisions if precision in found}
    not_tried = state.plan.not_tried | {key: why for part in parts for key, why in part.not_tried.items()}
    # The report is on the job's own precision, unless a quantized one has more to tell.
    quantized = [each for each in saved.values() if each.graph.quality.quantized_layers]
    reported = [*(each for each in quantized if not each.miss), *quantized, *saved.values()][0]
    for step, seconds in (pair for part in parts for pair in part.seconds.items()):
        state = state.timed("quantize", -seconds).timed(step, seconds)
    return state.warn(*(warning for each in saved.values() for warning in each.warnings)).replace(
        plan=state.plan.replace(precisions=list(saved), not_tried=not_tried),
        graphs={precision: each.graph for precision, each in saved.items()},
        misses=[each.miss for each in saved.values() if each.miss],
        search_record=reported.search_record,
        artifacts=state.artifacts
        | {name: file for each in saved.values() for name, file in each.models.items()}
        | ({"ranges.json": reported.ranges} if reported.ranges else {}),
    )
