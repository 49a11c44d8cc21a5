"""The ledger as a worker sees it.

Every call may be repeated. Those that speak for an attempt return False once the attempt has lost its
task, whether to a cancellation, a deadline or an expired lease.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from calibrant.jobs.database import Database, encode_step, key
from calibrant.jobs.records import Worker
from calibrant.jobs.steps import (
    FIRST_STEP,
    TASK_FORMAT,
    Outcome,
    Step,
    StepResult,
    in_every_format,
    in_format,
)
from calibrant.record import Problem
from calibrant.system.settings import Settings


@dataclass(frozen=True)
class Lease:
    job: str
    task: str
    attempt: int
    ticket: str
    step: Step
    parallel: bool
    inputs: list[StepResult]
    calibrators: list[str]  # Their devices. Empty for a parallel task, which cannot plan further ones.


def new_ticket() -> str:
    """A ticket names one attempt. Unlike its number, it is not given out again if Redis loses writes."""
    return secrets.token_hex(12)


class Leases:
    def __init__(self, settings: Settings, database: Database) -> None:
        self._settings = settings
        self._database = database

    def announce(self, worker: Worker) -> int:
        """Show the worker as live for one lease, and return how many tasks are ready on its queues."""
        return self._announce(worker, record=worker.model_dump_json(), seconds=self._settings.lease_seconds)

    def leave(self, worker: Worker) -> None:
        self._announce(worker)

    def claim(self, worker: str, queues: Sequence[str], ticket: str) -> Lease | None:
        """Lease the next task of the first of `queues` that has one. Their names include the format."""
        reply = self._database.run(
            "claim", worker=worker, queues=queues, ticket=ticket, lease_seconds=self._settings.lease_seconds
        )
        if reply is None:
            return None
        job, task, attempt, step, parallel, flat, (cpus, gpus) = reply
        results = sorted(zip(map(int, flat[::2]), flat[1::2], strict=True))
        return Lease(
            job=job,
            task=task,
            attempt=int(attempt),
            ticket=ticket,
            step=Step.model_validate_json(step),
            parallel=bool(parallel),
            inputs=[StepResult.model_validate_json(result) for _, result in results],
            calibrators=["cpu"] * cpus + ["cuda"] * gpus,
        )

    def submitter(self, job: str) -> str | None:
        with self._database.connection() as redis:
            name: str | None = redis.hget(key("job", job), "submitted_by")
        return name

    def store_url(self, job: str) -> str | None:
        """Return the store of the server that took the job."""
        with self._database.connection() as redis:
            url: str | None = redis.hget(key("job", job), "store")
        return url

    def heartbeat(self, lease: Lease, progress: float = 0, lines: Sequence[str] = ()) -> bool:
        seconds = self._settings.lease_seconds
        return self._fenced("heartbeat", lease, progress=progress, lines=lines, lease_seconds=seconds)

    def finish(self, lease: Lease, outcome: Outcome) -> bool:
        if lease.parallel:
            return self._fenced("finish", lease, result=StepResult(value=outcome.value).model_dump_json())
        if outcome.ending:
            ending, promotion = outcome.ending, outcome.ending.promotion
            return self._fenced(
                "finish",
                lease,
                ending=ending.model_dump(exclude={"promotion"}, exclude_none=True),
                promotion=promotion and promotion.model_dump_json(),
            )
        if outcome.then is None:
            message = f"the {lease.step.stage} stage did not say what comes next"
            return self.fail(lease, Problem(code="internal_error", message=message))
        parallel = [encode_step(step) for step in outcome.parallel]
        return self._fenced("finish", lease, parallel=parallel, follower=encode_step(outcome.then))

    def fail(self, lease: Lease, problem: Problem) -> bool:
        return self._fenced("fail", lease, problem=problem.model_dump())

    def retry_after_crash(self, lease: Lease, problem: Problem) -> bool:
        """The task itself may be the cause, so it gets few attempts."""
        limit = self._settings.max_attempts
        return self._fenced(
            "fail", lease, problem=problem.model_dump(), cause="crashes", limit=limit, pause=0
        )

    def retry_after_interruption(self, lease: Lease, problem: Problem) -> bool:
        """Something around the task failed, so it waits a while before the next attempt."""
        limit, pause = self._settings.max_interruptions, self._settings.retry_seconds
        return self._fenced(
            "fail", lease, problem=problem.model_dump(), cause="interruptions", limit=limit, pause=pause
        )

    def hand_back(self, lease: Lease) -> bool:
        return self._fenced("hand_back", lease)

    def start_again(self, lease: Lease) -> bool:
        """Begin the whole job anew, among the workers of this format."""
        return self._fenced("start_again", lease, step=encode_step(FIRST_STEP.replace(format=TASK_FORMAT)))

    def pass_on(self, lease: Lease) -> bool:
        """Leave the task to the workers of a later format."""
        return self._fenced("pass_on", lease, queue=in_format(lease.step.queue, TASK_FORMAT + 1))

    def _announce(self, worker: Worker, **arguments: Any) -> int:
        arguments |= {"worker": worker.id, "queues": in_every_format(worker.queues), "device": worker.device}
        return int(self._database.run("announce", **arguments))

    def _fenced(self, script: str, lease: Lease, **arguments: Any) -> bool:
        task = f"{lease.job}/{lease.task}"
        return bool(self._database.run(script, task=task, ticket=lease.ticket, **arguments))
