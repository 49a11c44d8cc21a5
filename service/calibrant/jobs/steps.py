"""How a stage tells the ledger what comes next.

A job is a chain of stages. A stage may fan out into parallel steps; when the last of them ends, the
ledger queues the step that follows and hands it their results.
"""

from typing import Any, Literal

from pydantic import ConfigDict

from calibrant.record import Problem, Record

CONTROL_QUEUE = "control"
CALIBRATE_QUEUE = "calibrate"


class Handover(Record):
    """Passed between stages as JSON, in which an infinite score must not turn into null."""

    model_config = ConfigDict(ser_json_inf_nan="constants")


class Step(Handover):
    stage: str
    queue: str
    payload: dict[str, Any] = {}
    label: str = ""
    weight: int = 1  # Units of progress, such as shards.
    optional: bool = False  # A failure is handed to the next step instead of failing the job.
    needs: str = ""  # The worker that this step waits for, in words.


class StepResult(Handover):
    """How one parallel step ended."""

    value: dict[str, Any] = {}
    error: Problem | None = None


class Ending(Handover):
    state: Literal["succeeded", "partial", "failed"]
    error: Problem | None = None


class Outcome(Handover):
    """A parallel step sets `value`. Any other sets `then`, perhaps after `parallel`, or `ending`."""

    value: dict[str, Any] = {}
    parallel: list[Step] = []
    then: Step | None = None
    ending: Ending | None = None
