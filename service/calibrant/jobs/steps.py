"""How a stage tells the ledger what comes next.

A job is a chain of stages. A stage may fan out into parallel steps; when the last of them ends, the
ledger queues the step that follows and hands it their results.
"""

from typing import Any, Literal

from calibrant.record import Problem, Record

CONTROL_QUEUE = "control"
CALIBRATE_QUEUE = "calibrate"


class Step(Record):
    stage: str
    queue: str
    payload: dict[str, Any] = {}
    label: str = ""
    weight: int = 1  # Units of progress, such as shards.
    optional: bool = False  # A failure is handed to the next step instead of failing the job.
    needs: str = ""  # The worker that this step waits for, in words.


class StepResult(Record):
    """How one parallel step ended."""

    value: dict[str, Any] = {}
    error: Problem | None = None


class Ending(Record):
    state: Literal["succeeded", "partial", "failed"]
    error: Problem | None = None


class Outcome(Record):
    """A parallel step sets `value`. Any other sets `then`, perhaps after `parallel`, or `ending`."""

    value: dict[str, Any] = {}
    parallel: list[Step] = []
    then: Step | None = None
    ending: Ending | None = None
