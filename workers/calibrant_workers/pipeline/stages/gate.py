"""Take in the precisions' verdicts. A miss fails the job only if no graph is left to build."""

from calibrant_workers.pipeline.state import FlowState
from calibrant_workers.pipeline.task import Task


def run(task: Task, state: FlowState) -> FlowState:
    if len(state.misses) < len(state.graphs):
        return state.warn(*state.misses)
    return state.warn(*state.misses[:-1]).replace(error=state.misses[-1])
