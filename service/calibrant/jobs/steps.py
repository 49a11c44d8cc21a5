"""How a worker tells the ledger what comes next.

A job is a chain of stages. A stage may fan out into parallel steps; when the last of them ends, the
ledger queues the step that follows and hands it their results.
"""

from typing import Any, Literal

from pydantic import ConfigDict

from calibrant.record import Problem, Record
from calibrant.releases import Promotion

CONTROL_QUEUE = "control"
CALIBRATE_QUEUE = "calibrate"
# Raise it with any release that changes what stages hand each other, or what a spec may hold.
TASK_FORMAT = 3

# Why an attempt failed, where the job is not plainly to blame. docs/operating.md has their limits.
Cause = Literal["bug", "crash", "environment", "interruption", "outage"]


class Handover(Record):
    """Passed between stages as JSON, in which an infinite score must not turn into null."""

    model_config = ConfigDict(ser_json_inf_nan="constants")


class Step(Handover):
    stage: str
    queue: str
    format: int = 1
    payload: dict[str, Any] = {}
    label: str = ""
    weight: int = 1  # Units of progress, such as shards.
    optional: bool = False  # A failure is handed to the next step instead of failing the job.
    needs: str = ""  # The worker that this step waits for, in words.

    @property
    def is_outdated(self) -> bool:
        """Whether it rests on working files of another format. The first and last stages never do."""
        return self.format != TASK_FORMAT and self.stage not in ("plan", "publish", "promote")


FIRST_STEP = Step(stage="plan", queue=CONTROL_QUEUE, format=TASK_FORMAT)


class Activity(Handover):
    """Where a task stands that has steps of its own, as the search has."""

    step: str | None = None  # The one that runs now.
    seconds: dict[str, float] = {}


class StepResult(Handover):
    """How one parallel step ended."""

    value: dict[str, Any] = {}
    error: Problem | None = None


class Ending(Handover):
    state: Literal["succeeded", "partial", "failed"]
    error: Problem | None = None
    promotion: Promotion | None = None


class Outcome(Handover):
    """A parallel step sets `value`. Any other sets `then`, perhaps after `parallel`, or `ending`."""

    value: dict[str, Any] = {}
    parallel: list[Step] = []
    then: Step | None = None
    ending: Ending | None = None
