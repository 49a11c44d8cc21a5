"""What a worker and its child say to each other, one JSON line a message, on a socket of their own."""

from typing import Literal

from calibrant.hardware.machine import Machine
from calibrant.jobs.records import Submission
from calibrant.jobs.steps import Activity, Cause, Handover, Outcome, Step, StepResult
from calibrant.record import Problem

# Besides the causes that are retried: the job's own fault, and working files that are gone.
Fault = Literal[Cause, "job", "lost_files"]


class Assignment(Handover):
    job: str
    task: str
    attempt: int
    ticket: str
    step: Step
    inputs: list[StepResult]
    submission: Submission | None  # None if it is the same job as this child's last.
    scratch: str
    calibrators: list[str]


class Checkup(Handover):
    """Is this worker fit for work? The rest says what has failed, if anything has."""

    scratch: str
    job: str | None = None
    stage: str | None = None
    code: str | None = None


class Verifying(Handover):
    """Verify the engines of this note or, without one, find a note of some that this machine can run."""

    machine: Machine
    worker: str
    note: str | None = None


class Request(Handover):
    """Work to do, a checkup, or a question: which device works, or to let go of the warm session."""

    subject: Assignment | Checkup | Verifying | Literal["device", "tidy"]


class Report(Handover):
    """A request is answered by any number of `progress`, `activity` and `log`, then by one of the rest."""

    progress: float | None = None
    activity: Activity | None = None
    log: str | None = None
    device: Literal["cpu", "cuda"] | None = None
    store: str = ""  # Its identity, after a checkup.
    published: bool = False  # Whether a checkup found the job's manifest.
    note: str | None = None  # Of unverified engines.
    outcome: Outcome | None = None
    problem: Problem | None = None
    fault: Fault = "job"
    traceback: str | None = None

    @property
    def last(self) -> bool:
        return self.progress is None and self.activity is None and self.log is None
