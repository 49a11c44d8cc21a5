"""How a worker tells the ledger what comes next.

A job is a chain of stages. A stage may fan out into parallel steps; when the last of them ends, the
ledger queues the step that follows and hands it their results.
"""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import ConfigDict

from calibrant.record import Problem, Record
from calibrant.releases import Promotion
from calibrant.spec import JobSpec

CONTROL_QUEUE = "control"
CALIBRATE_QUEUE = "calibrate"
# Raise it with any release that changes what stages hand each other, or what a spec may hold.
TASK_FORMAT = 3

# Why an attempt failed, where the job is not plainly to blame. docs/faults.md has each one's limits.
Cause = Literal["bug", "crash", "environment", "interruption", "outage"]


def in_format(queue: str, task_format: int) -> str:
    """Each format has its own part of a queue, where the workers of earlier ones never look."""
    return queue if task_format == 1 else f"{queue}@{task_format}"


def in_every_format(queues: Iterable[str]) -> list[str]:
    return [in_format(queue, number) for queue in queues for number in range(TASK_FORMAT, 0, -1)]


def without_format(queue: str) -> str:
    return queue.partition("@")[0]


class Handover(Record):
    """Passed between stages as JSON, in which an infinite score must not turn into null."""

    model_config = ConfigDict(ser_json_inf_nan="constants")


class Step(Handover):
    stage: str
    queue: str
    format: int = 1  # The least that a worker must know.
    payload: dict[str, Any] = {}
    label: str = ""
    weight: int = 1  # Units of progress, such as shards.
    optional: bool = False  # A failure is handed to the next step instead of failing the job.
    needs: str = ""  # The worker that this step waits for, in words.

    @property
    def is_outdated(self) -> bool:
        """Whether it rests on working files of an earlier format. The first and last stages never do."""
        return self.format < TASK_FORMAT and self.stage not in ("plan", "publish")


FIRST_STEP = Step(stage="plan", queue=CONTROL_QUEUE)


def first_step(spec: JobSpec, *, has_boundary: bool = False) -> Step:
    """The first release's workers fail a spec that they cannot read, so they must not be given one."""
    if has_boundary or spec.class_names:  # Earlier workers know neither.
        return FIRST_STEP.replace(format=3)
    is_auto = "auto" in (spec.precision, *spec.named_precisions)
    is_new = spec.quality.metrics or spec.quality.min_speedup or is_auto or spec.baseline or spec.promote
    return FIRST_STEP.replace(format=2) if is_new or spec.has_raw_options else FIRST_STEP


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
