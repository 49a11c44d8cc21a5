"""Running one step of the flow: from the ledger's JSON to a stage's records, and on to the next steps."""

import gc
import importlib
import sys
import time
from dataclasses import replace
from types import ModuleType
from typing import Any, get_type_hints

from calibrant.jobs.steps import CALIBRATE_QUEUE, TASK_FORMAT, Ending, Outcome, Step, StepResult
from calibrant.record import StoredFile
from calibrant.system.settings import Settings
from calibrant_workers.pipeline.flow import FLOW, Parallel, Route, Stage
from calibrant_workers.pipeline.state import FlowState
from calibrant_workers.pipeline.task import Order, Task
from calibrant_workers.wording import naming


def run_step(task: Task, step: Step, inputs: list[StepResult]) -> Outcome:
    """A stage's `run` is given what its signature asks for: `state`, `order` or both."""
    started = time.monotonic()
    run, stage = load_stage(task.settings, step.stage).run, FLOW[step.stage]
    takes, given = get_type_hints(run), {}
    if "order" in takes:
        given["order"] = takes["order"].model_validate(step.payload)
    if "state" in takes:
        given["state"] = read_state(task, step, inputs)
        joined = FLOW.get(step.payload.get("joins", ""))
        if isinstance(joined, Parallel) and joined.again and joined.again(given["state"]):
            return _follow(task, given["state"], Route(each=step.payload["joins"], then=step.stage))
    is_of_one = "state" in given and not (isinstance(stage, Stage) and stage.for_all_parts)
    own = given["state"].own(task) if is_of_one else task
    with naming(given["state"].plan.part if is_of_one else None):
        if stage.queue == CALIBRATE_QUEUE:
            from calibrant_workers.inference.gpu_memory import within_gpu_memory  # It loads ONNX Runtime.

            result = within_gpu_memory(
                lambda settings: run(replace(own, settings=settings), **given), task.settings, task.log
            )
        else:
            result = run(own, **given)
    seconds = round(time.monotonic() - started, 2)

    if isinstance(stage, Parallel):
        return Outcome(value=result.model_dump() | {"seconds": seconds})
    if isinstance(result, Ending):
        return Outcome(ending=result)
    route = next(route for route in stage.routes if route.when is None or route.when(result))
    if isinstance(result, Order):
        return Outcome(then=_step(route.then, result, {}))
    return _follow(task, result.timed(step.stage, seconds), route)


def _follow(task: Task, state: FlowState, route: Route) -> Outcome:
    saved = {"state": task.save("state.json", state).model_dump()}
    if route.each is None:
        return Outcome(then=_step(route.then, Order(), saved))
    orders = load_stage(task.settings, route.each).split(state.own(task), state)
    parallel = [_step(route.each, order, saved) for order in orders]
    return Outcome(parallel=parallel, then=_step(route.then, Order(), saved | {"joins": route.each}))


def read_state(task: Task, step: Step, inputs: list[StepResult]) -> FlowState:
    state = task.load(StoredFile.model_validate(step.payload["state"]), FlowState)
    if "joins" in step.payload:
        parallel = load_stage(task.settings, step.payload["joins"])
        kind = get_type_hints(parallel.run)["return"]
        state = parallel.join(
            state.own(task), state, [each.error or kind.model_validate(each.value) for each in inputs]
        )
        for each in inputs:
            state = state.timed(step.payload["joins"], each.value.get("seconds", 0))
    return state


def _step(name: str, order: Order, payload: dict[str, Any]) -> Step:
    stage = FLOW[name]
    return Step(
        stage=name,
        queue=order.queue or stage.queue,
        format=TASK_FORMAT,
        payload=payload | order.model_dump(exclude=set(Order.model_fields)),
        label=order.label,
        weight=order.weight,
        optional=isinstance(stage, Parallel) and stage.fails_alone,
        needs=order.needs,
    )


def load_stage(settings: Settings, stage: str) -> ModuleType:
    name = f"{settings.stage_package}.{stage}"
    if name not in sys.modules:
        # What an import makes is never garbage. Keeping it from the collector makes both far quicker.
        gc.disable()
        try:
            importlib.import_module(name)
        finally:
            gc.freeze()
            gc.enable()
    return sys.modules[name]
