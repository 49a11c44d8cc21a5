"""What the ledger reports about jobs, workers and queues. These are also the HTTP API's bodies."""

from datetime import datetime
from typing import Any, Literal

from calibrant.record import Open, Problem, Record
from calibrant.releases import Promotion
from calibrant.sources.boundary import Boundary

JOB_FORMAT = 1

JobState = Literal["queued", "running", "succeeded", "partial", "failed", "cancelled"]
FINAL_STATES: frozenset[JobState] = frozenset({"succeeded", "partial", "failed", "cancelled"})


class StageProgress(Record):
    """All of a job's tasks of one stage so far. The total grows when a stage comes round again."""

    stage: str
    state: Open[Literal["queued", "running", "done", "failed", "cancelled"]]
    done: float  # In the stage's own units, such as shards, with the running tasks' fractions.
    total: int
    failed: int = 0
    seconds: float = 0  # Worker time of the tasks that have ended.


class Wait(Record):
    """Tasks that no live worker can take."""

    queue: str
    needs: str
    tasks: int


class Delivery(Record):
    state: Open[Literal["pending", "delivered", "failed"]]
    attempts: int = 0
    error: str | None = None


class Job(Record):
    format: int = JOB_FORMAT
    id: str
    name: str | None = None
    state: Open[JobState]
    labels: dict[str, str] = {}
    submitted_by: str | None = None
    spec: dict[str, Any] | None = None  # Left out of lists, since it can name thousands of shards.
    created_at: datetime
    started_at: datetime | None = None
    finished_at: datetime | None = None
    deadline_at: datetime
    stage: str | None = None
    progress: list[StageProgress] = []
    waiting_for: list[Wait] = []
    error: Problem | None = None
    published: bool = False  # Whether there is a manifest. A job that missed its gate has one too.
    webhook: Delivery | None = None
    promotion: Promotion | None = None

    @property
    def shortfall(self) -> Problem | None:
        """Why an ended job did less than it was asked to, which includes moving an alias."""
        return self.error or (self.promotion.error if self.promotion else None)

    @property
    def ended(self) -> bool:
        return self.finished_at is not None


class Submission(Record):
    """What a job was given to work with. No route shows it."""

    spec: str  # The fields that were set, as JSON.
    submitted_by: str | None = None
    boundary: Boundary | None = None


class JobPage(Record):
    """Newest first."""

    jobs: list[Job]
    next_cursor: str | None = None


class Event(Record):
    """A line in a job's history. The last is of the kind `state`, with a final state."""

    id: int  # Counts up from 1 within a job.
    time: datetime
    kind: Open[Literal["state", "stage", "log", "retry", "waiting", "error"]]
    message: str
    state: Open[JobState] | None = None
    stage: str | None = None
    task: str | None = None
    code: str | None = None

    @property
    def final(self) -> bool:
        return self.state in FINAL_STATES


class Worker(Record):
    id: str
    host: str
    pid: int
    version: str
    task_format: int = 1
    queues: list[str]
    device: str = "cpu"  # What it calibrates on.
    details: dict[str, Any] = {}  # Its GPU and TensorRT versions.
    metrics: list[str] | None = None  # Its plug-ins.
    started_at: datetime
    seen_at: datetime
    problem: Problem | None = None  # Why it takes no work now.
    job: str | None = None
    task: str | None = None
    stage: str | None = None


class Queue(Record):
    name: str
    queued: int
    running: int
    workers: int


class Counters(Record):
    """Totals since Redis was last empty, but for `jobs`, which counts the records held now."""

    jobs: dict[JobState, int]
    jobs_submitted: int
    jobs_ended: dict[str, int]  # By final state.
    tasks: dict[str, dict[str, int]]  # By stage, then succeeded, failed, retried or handed_back.
    task_seconds: dict[str, float]  # By stage.
    webhooks: dict[str, int]  # Attempts by result: delivered, retried or failed.
