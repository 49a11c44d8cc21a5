"""The part of a build that needs the target's own GPU: running the engine, gating it and timing it."""

import functools
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter

from calibrant.artifacts.interface import profiles_of
from calibrant.hardware.targets import Precision
from calibrant.record import Problem
from calibrant.runtime.device import device_memory
from calibrant.runtime.runner import EngineRunner, latencies_in_turn
from calibrant.spec.engines import EngineRequest
from calibrant.spec.shapes import Profile
from calibrant_workers.arrays import Arrays
from calibrant_workers.engines.feeds import at_optimum
from calibrant_workers.engines.library import Library
from calibrant_workers.engines.reference import (
    REFERENCE_NAME,
    choose_samples,
    dump_reference,
    limits_for,
    load_reference,
)
from calibrant_workers.engines.verification import Execution, Reference, verify_engine
from calibrant_workers.evaluation.rounding import round_if_quantized
from calibrant_workers.graph.files import load_model, save_model
from calibrant_workers.inference.session import open_session
from calibrant_workers.pipeline.samples import evaluation_samples, metric_config
from calibrant_workers.pipeline.state import FlowState
from calibrant_workers.pipeline.task import Task


def execute(
    task: Task,
    state: FlowState,
    library: Library,
    plan: memoryview,
    profiles: list[Profile],
    precision: Precision,
) -> Execution:
    config, reference = metric_config(task, state), _reference(task, state)
    if inherited := state.artifacts.get(REFERENCE_NAME):  # All that a job:// has of the samples.
        few = load_reference(task.store.read(inherited.key))
        config = replace(config, limits=limits_for(state.graphs[precision].quality, few))
        reference = replace(reference, batches=lambda: few)
    with device_memory() as memory, EngineRunner(library, plan, memory) as runner:
        return verify_engine(runner, profiles, config, precision, reference)


def with_reference_file(task: Task, state: FlowState) -> FlowState:
    """Set a few samples aside for whoever runs the engines later."""
    reference, plan = _reference(task, state), state.plan
    if state.error or not (task.spec.reference and reference.batches):
        return state
    profiles = TypeAdapter(list[Profile]).validate_python(profiles_of(state.engines))
    few = choose_samples(reference.batches, profiles, plan.inputs, plan.outputs, reference.float_model)
    saved = {REFERENCE_NAME: task.save(REFERENCE_NAME, dump_reference(few))} if few else {}
    return state.replace(artifacts=state.artifacts | saved)


def time_in_turn(
    task: Task, state: FlowState, library: Library, plans: list[memoryview], profiles: list[Profile]
) -> list[float]:
    """Each engine's latency at the first `opt` shapes."""
    example = next(iter(evaluation_samples(task, state))).inputs if state.reference else None
    feeds = at_optimum(next(iter(profiles), {}), state.plan.inputs, example)
    with ExitStack() as stack:
        runners = []
        for plan in plans:
            runners.append(
                stack.enter_context(EngineRunner(library, plan, stack.enter_context(device_memory())))
            )
            runners[-1].run(feeds)
        return latencies_in_turn(runners)


def verification_warnings(request: EngineRequest, verification: Execution) -> list[Problem]:
    warnings = []
    ungated = [str(number) for number, profile in enumerate(verification.profiles, 1) if not profile.samples]
    if ungated:
        message = (
            f"{request.folder} ran, but was not gated on profile {', '.join(ungated)}, "
            "for which there is no evaluation sample to compare"
        )
        warnings.append(Problem(code="profile_not_gated", message=message))
    return warnings


def _reference(task: Task, state: FlowState) -> Reference:
    @functools.cache
    def session() -> Any:
        # On the CPU, which leaves the GPU's memory and clock to the engine.
        round_if_quantized(model := load_model(task.fetch_model(state.plan.model)))
        save_model(model, path := task.scratch / "reference.onnx")
        return open_session(path, task.settings.replace(device="cpu"))

    def float_model(feeds: Arrays) -> Arrays:
        names = [output.name for output in session().get_outputs()]
        return dict(zip(names, session().run(names, feeds), strict=True))

    # An engine draws numbers of its own, and does not give what a plugin reads.
    if state.reference is None or state.plan.random_nodes or state.plan.measured_outputs:
        return Reference(None, float_model)
    return Reference(lambda: iter(evaluation_samples(task, state)), float_model)
