"""What a worker and its child say to each other, one JSON line a message, on a socket of their own."""

from typing import Literal

from calibrant.jobs.steps import Handover, Outcome, Step, StepResult
from calibrant.record import Problem

# What a failure calls for: no further attempt, a few at once, several after a pause, or a newer worker.
Fault = Literal["final", "crash", "interruption", "too_old"]


class Assignment(Handover):
    job: str
    task: str
    attempt: int
    step: Step
    inputs: list[StepResult]
    spec: str | None  # JSON; None if it is the same job as this child's last.
    submitted_by: str | None = None  # Sent with the spec.
    scratch: str
    calibrators: list[str]


class Request(Handover):
    """A task to run, or a question: which device works, or to let go of the warm session."""

    subject: Assignment | Literal["device", "tidy"]


class Report(Handover):
    """A request is answered by any number of `progress` and `log` reports, and then by one of the rest."""

    progress: float | None = None
    log: str | None = None
    device: Literal["cpu", "cuda"] | None = None
    outcome: Outcome | None = None
    problem: Problem | None = None
    fault: Fault = "final"
    traceback: str | None = None

    @property
    def last(self) -> bool:
        return self.progress is None and self.log is None
