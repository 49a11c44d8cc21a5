"""How far the search for one precision has come."""

from typing import Any, Self

from calibrant.jobs.steps import CALIBRATE_QUEUE, Step
from calibrant.record import Record, StoredFile
from calibrant.targets import Precision
from calibrant_workers.search.trials import Trial
from calibrant_workers.stages.state import JobState
from calibrant_workers.stages.task import Task


class Progress(Record):
    precision: Precision
    best: StoredFile | None = None  # A Recipe.
    trials: list[Trial] = []

    @classmethod
    def of(cls, task: Task) -> Self:
        return task.load(StoredFile.model_validate(task.payload["progress"]), cls)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def step(self, task: Task, state: JobState, stage: str, **payload: Any) -> Step:
        saved = task.save("progress.json", self).model_dump()
        return state.step(task, stage, CALIBRATE_QUEUE, progress=saved, **payload)
