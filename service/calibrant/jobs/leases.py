"""The ledger as a worker sees it.

Every call may be repeated. Those that speak for an attempt return False once the attempt has lost its
task, whether to a cancellation, a deadline or an expired lease.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from calibrant.jobs.database import Database, encode_step, key
from calibrant.jobs.fleet_store import fleet_identity
from calibrant.jobs.records import Worker
from calibrant.jobs.steps import (
    CONTROL_QUEUE,
    FIRST_STEP,
    TASK_FORMAT,
    Activity,
    Cause,
    Outcome,
    Step,
    StepResult,
)
from calibrant.record import Problem
from calibrant.system.settings import Settings


class OtherStoreError(Exception):
    """The worker's store or task format is not the fleet's."""


class News(NamedTuple):
    ready_tasks: int
    outdone_in: list[str]  # The stages in which another worker did a task that this one had failed.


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

    def announce(self, worker: Worker) -> News:
        """Show the worker as live for one lease. One with a `problem` serves no queue."""
        record, seconds = worker.model_dump_json(), self._settings.lease_seconds
        return self._announce(worker, record=record, seconds=seconds, able=worker.problem is None)

    def leave(self, worker: Worker) -> None:
        self._announce(worker)

    def take_turn(self, chore: str) -> bool:
        """True for one worker in each lease, so that a large fleet does not all look for the same thing."""
        with self._database.connection() as redis:
            return bool(
                redis.set(key("turn", chore), 1, nx=True, px=int(1000 * self._settings.lease_seconds))
            )

    def claim(
        self, worker: str, queues: Sequence[str], ticket: str, store: str | None = None
    ) -> Lease | None:
        """Lease the next task of the first of `queues` that has one. `store` is an identity."""
        seconds = self._settings.lease_seconds
        reply = self._database.run(
            "claim",
            worker=worker,
            queues=queues,
            ticket=ticket,
            store=store and fleet_identity(store),
            lease_seconds=seconds,
        )
        if isinstance(reply, str):
            raise OtherStoreError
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

    def heartbeat(
        self, lease: Lease, progress: float = 0, lines: Sequence[str] = (), activity: Activity | None = None
    ) -> bool:
        return self._fenced(
            "heartbeat",
            lease,
            progress=progress,
            lines=lines,
            activity=activity and activity.model_dump_json(exclude_none=True),
            lease_seconds=self._settings.lease_seconds,
        )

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

    def retry(self, lease: Lease, problem: Problem, cause: Cause, *, published: bool = False) -> bool:
        """Try again, on another worker if there is one. A job that is `published` is never given up."""
        few, several = self._settings.max_attempts, self._settings.max_interruptions
        # The job fails after `limit` failures, once `opinions` workers have tried or no other is left.
        limit, opinions, pause = {
            "bug": (1, few, 0),
            "crash": (few, few, 0),
            "environment": (1, several, 0),
            "interruption": (several, several, self._settings.retry_seconds),
            "outage": (several, several, self._settings.retry_seconds),
        }[cause]
        retry = {"cause": cause, "limit": limit, "opinions": opinions, "pause": pause}
        retry |= {"patient": cause == "outage", "reserved_seconds": 4 * self._settings.lease_seconds}
        return self._fenced("fail", lease, problem=problem.model_dump(), retry=retry, published=published)

    def hand_back(self, lease: Lease) -> bool:
        return self._fenced("hand_back", lease)

    def start_again(self, lease: Lease, loss: Problem | None = None) -> bool:
        """Begin the whole job anew, perhaps after a loss of its files."""
        cause = loss.message if loss else "another release began this job"
        return self._fenced(
            "start_again",
            lease,
            step=encode_step(FIRST_STEP),
            code="started_again",
            message=f"{cause}, so it starts again",
            problem=loss and loss.model_dump(),
            limit=loss and self._settings.max_attempts,
        )

    def skip_to_publishing(self, lease: Lease) -> bool:
        return self._fenced(
            "start_again",
            lease,
            step=encode_step(Step(stage="publish", queue=CONTROL_QUEUE, format=TASK_FORMAT)),
            code="already_published",
            message="the store has this job's manifest already, so Redis has lost some writes",
        )

    def _announce(self, worker: Worker, **arguments: Any) -> News:
        arguments |= {"worker": worker.id, "queues": worker.queues, "device": worker.device}
        return News(*self._database.run("announce", **arguments))

    def _fenced(self, script: str, lease: Lease, **arguments: Any) -> bool:
        task = f"{lease.job}/{lease.task}"
        return bool(self._database.run(script, task=task, ticket=lease.ticket, **arguments))
