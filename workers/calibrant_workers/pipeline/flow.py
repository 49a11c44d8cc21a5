"""The whole way of a job: every stage, its queue, and what follows it.

A stage is the module of that name in stages/. A job starts at `plan`, and each `Stage` on its way takes the
`FlowState` and returns a new one. The first of the stage's routes whose condition holds for that state says
what follows. A route with `each` first fans out into `Parallel` tasks, and goes on when all have ended.
"""

from collections.abc import Callable
from dataclasses import dataclass

from calibrant.hardware.targets import BUILD_QUEUE
from calibrant.jobs.steps import CALIBRATE_QUEUE, CONTROL_QUEUE
from calibrant_workers.pipeline.state import FlowState


@dataclass(frozen=True)
class Route:
    label: str = ""
    when: Callable[[FlowState], object] | None = None
    each: str | None = None
    then: str = ""


@dataclass(frozen=True)
class Stage:
    """Its module has `run`."""

    queue: str
    routes: list[Route]
    for_all_parts: bool = False  # It gets the whole spec. Any other is of one graph.


@dataclass(frozen=True)
class Parallel:
    """Its module has `split`, which gives orders, `run` for one order, and `join` for all their results."""

    queue: str
    fails_alone: bool = False  # A task's failure goes to `join`, instead of ending the job.
    again: Callable[[FlowState], object] | None = None  # If it holds after `join`, there is another round.


FLOW: dict[str, Stage | Parallel] = {
    # Pin the model and the shards to their present versions, and check them against each other.
    "plan": Stage(
        CONTROL_QUEUE,
        [
            Route("earlier parts", lambda state: state.graphs and state.parts, each="build", then="combine"),
            Route("earlier job", lambda state: state.graphs, each="build", then="assemble"),
            Route("data", lambda state: state.to_collect, each="collect", then="merge"),
            Route(then="sample"),
        ],
    ),
    # Run a group of shards through the model, for a statistics record of each.
    "collect": Parallel(CALIBRATE_QUEUE),
    # Decide which shards to leave out, and add up the rest.
    "merge": Stage(
        CONTROL_QUEUE,
        [
            Route("many records", lambda state: state.to_merge, each="sum", then="merge"),
            Route("evaluation data", lambda state: state.to_collect, each="collect", then="merge"),
            Route(then="sample"),
        ],
    ),
    # Add up a part of the records.
    "sum": Parallel(CONTROL_QUEUE),
    # Set the evaluation samples aside, with the float model's outputs.
    "sample": Stage(CALIBRATE_QUEUE, [Route(each="quantize", then="gate")]),
    # Search for one precision's graphs, and measure them.
    "quantize": Parallel(CALIBRATE_QUEUE),
    # Decide whether any graph is left to build.
    "gate": Stage(
        CONTROL_QUEUE,
        [
            Route("folder", lambda state: state.parts or state.plan.generation, each="build", then="combine"),
            Route("baseline", lambda state: state.to_challenge, each="build", then="challenge"),
            Route(each="build", then="assemble"),
        ],
    ),
    # Build one target's engine beside an FP16 one, on the queue for its runtime and GPU.
    "build": Parallel(BUILD_QUEUE, fails_alone=True, again=lambda state: state.to_build),
    # Give the next part its turn. After the last, decode through them all, and gate that.
    "combine": Stage(
        CALIBRATE_QUEUE,
        [
            Route("next part", lambda state: state.to_collect, each="collect", then="merge"),
            Route("next part, no data", lambda state: not state.graphs, then="sample"),
            Route("only to build", lambda state: not state.is_built, each="build", then="combine"),
            Route("baseline", lambda state: state.to_challenge, then="challenge"),
            Route(then="assemble"),
        ],
        for_all_parts=True,
    ),
    # Compare with the job that the baseline's alias names, on this job's evaluation samples.
    "challenge": Stage(CALIBRATE_QUEUE, [Route(then="assemble")]),
    # Write the exports, the report and the manifest.
    "assemble": Stage(CONTROL_QUEUE, [Route(then="publish")], for_all_parts=True),
    # Put the files in place, and end the job unless it is to be promoted.
    "publish": Stage(CONTROL_QUEUE, [Route(then="promote")]),
    # Move the alias, and end the job.
    "promote": Stage(CONTROL_QUEUE, []),
}
