"""The ledger as its users see it: submit jobs, follow them, and look at the fleet."""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from datetime import datetime
from itertools import chain
from typing import get_args

from calibrant.errors import CalibrantError, SpecError
from calibrant.jobs.connection import TIMEOUT_SECONDS
from calibrant.jobs.database import Database, encode_step, key
from calibrant.jobs.dispatch import Dispatcher
from calibrant.jobs.records import (
    JOB_FORMAT,
    Counters,
    Event,
    Job,
    JobPage,
    JobState,
    Queue,
    Submission,
    Worker,
)
from calibrant.jobs.steps import CALIBRATE_QUEUE, CONTROL_QUEUE, FIRST_STEP
from calibrant.jobs.stored import group_tallies, is_readable, parse_job
from calibrant.sources.boundary import Boundary
from calibrant.spec import JobSpec
from calibrant.spec.job_ids import new_job_id
from calibrant.system.settings import Settings

_TEN_YEARS = 10 * 365 * 86_400
_PAGE = 100


class Ledger:
    """Safe to share between threads. While Redis is away, every method raises `ledger_unavailable`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.database = Database(settings)
        self.dispatcher = Dispatcher(settings, self.database)

    def close(self) -> None:
        self.dispatcher.close()
        self.database.close()

    def ping(self) -> None:
        """Raise unless Redis takes writes."""
        with self.database.connection() as redis:
            redis.set(key("ping"), 1, px=1000)

    def submit(
        self,
        spec: JobSpec,
        *,
        job_id: str | None = None,
        submitted_by: str | None = None,
        boundary: Boundary | None = None,
        idempotency_key: str | None = None,
        model_as_given: str | None = None,
        only_queues: Collection[str] | None = None,
    ) -> tuple[Job, bool]:
        """Record and queue a job. Return it, and whether it is new rather than the key's earlier job.

        A key belongs to `submitted_by`. With `only_queues`, a step for any other queue fails at once instead
        of waiting for a worker.
        """
        fields = {"format": JOB_FORMAT, "labels": json.dumps(spec.labels)}
        if self.settings.store_url is not None:
            fields["store"] = self.settings.store_url
        if spec.name is not None:
            fields["name"] = spec.name
        if submitted_by is not None:
            fields["submitted_by"] = submitted_by
        if boundary is not None:
            fields["boundary"] = boundary.model_dump_json()
        if spec.webhook is not None:
            fields["webhook_state"] = "pending"
        if only_queues is not None:
            fields["only_queues"] = json.dumps(dict.fromkeys(only_queues, True))
        # Defaults are left out, so that a release which adds a field still knows a repeated request.
        chosen = spec.model_dump(mode="json", exclude_defaults=True)
        chosen["model"] = model_as_given or spec.model  # An alias may have moved since, by this very job.
        digest = None if idempotency_key is None else _digest(idempotency_key)
        verdict, job_id = self.database.run(
            "submit",
            job=job_id or new_job_id(),
            spec=spec.model_dump_json(exclude_unset=True),
            fields=list(chain.from_iterable(fields.items())),
            indexes=_indexes(spec.name, spec.labels),
            lower_name=spec.name and spec.name.lower(),
            fingerprint=_digest(json.dumps(chosen, sort_keys=True)),
            idempotency=digest and f"{_digest(submitted_by or '')}:{digest}",
            ownerless_key=digest,
            submitted_by=submitted_by,
            has_boundary=boundary is not None,
            deadline_seconds=min(spec.deadline_seconds, _TEN_YEARS),
            max_active=self.settings.max_queued_jobs,
            step=encode_step(FIRST_STEP),
        )
        if verdict == "conflict":
            # Tokens of one name may be for different models.
            earlier = "a job" if boundary and not boundary.sees(self.name_of(job_id)) else f"job {job_id}"
            raise CalibrantError(
                "idempotency_conflict",
                f"this idempotency key belongs to {earlier}, which has another spec; use a new key",
            )
        if verdict == "full":
            raise CalibrantError(
                "queue_full",
                f"{self.settings.max_queued_jobs} jobs are unfinished, which is the limit; "
                "try again later, or raise CALIBRANT_MAX_QUEUED_JOBS",
            )
        job = self.get(job_id)
        self.dispatcher.top_up()
        return job, verdict == "created"

    def get(self, job_id: str, *, with_spec: bool = True) -> Job:
        """A spec can take megabytes, and as long to parse."""
        for job in self._describe([job_id], listing=False, specs=with_spec):
            return job
        raise job_not_found(job_id)

    def spec(self, job_id: str) -> str | None:
        """Return a job's spec as it was stored: the fields that were set, as JSON."""
        with self.database.connection() as redis:
            text: str | None = redis.get(key("spec", job_id))
        return text

    def name_of(self, job_id: str) -> str | None:
        """Return the name of a job's model, or None if there is no such job."""
        with self.database.connection() as redis:
            name: str | None = redis.hget(key("job", job_id), "name") if job_id.isascii() else None
        return name

    def submission(self, job_id: str) -> Submission | None:
        """Read in one transaction, so that a job that is being deleted never seems to have no boundary."""
        with self.database.connection() as redis, redis.pipeline() as pipeline:
            pipeline.get(key("spec", job_id)).hmget(key("job", job_id), "submitted_by", "boundary")
            spec, (submitted_by, boundary) = pipeline.execute()
        if spec is None:
            return None
        return Submission(spec=spec, submitted_by=submitted_by, boundary=json.loads(boundary or "null"))

    def submissions(self, among: Collection[str]) -> Iterator[Submission]:
        """Yield those of the jobs whose names fit one of the patterns, newest first."""
        before = None
        while found := self.database.run("find", indexes=["all"], among=among, before=before, limit=_PAGE):
            yield from filter(None, (self.submission(job_id) for job_id, _ in found))
            before = found[-1][1]

    def list_jobs(
        self,
        *,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
        state: JobState | None = None,
        search: str | None = None,
        among: Collection[str] | None = None,
        cursor: str | None = None,
        limit: int = 50,
    ) -> JobPage:
        """Return the jobs that meet every filter.

        `search` looks for a part of the name or the id, and `among` has patterns of whole names, with `*`.
        """
        if cursor and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 16):
            raise SpecError("invalid_cursor", "the cursor is not one that a list of jobs gave")
        found = self.database.run(
            "find",
            indexes=_indexes(name, labels or {}) + ([f"state:{state}"] if state else []),
            search=search.lower() if search else None,
            among=among,
            before=cursor or None,
            limit=limit + 1,
        )
        return JobPage(
            jobs=self._describe([job_id for job_id, _ in found[:limit]], listing=True),
            next_cursor=found[limit - 1][1] if len(found) > limit else None,
        )

    def events(self, job_id: str, after: int = 0, wait: float = 0, limit: int = 1000) -> list[Event]:
        """Return the events with ids above `after`, waiting a few seconds at most for the first."""
        block = max(1, int(min(wait, TIMEOUT_SECONDS / 2) * 1000)) if wait > 0 else None
        start = f"{min(max(after, 0), 2**62)}-0"
        with self.database.connection() as redis:
            if not job_id.isascii() or not redis.exists(key("job", job_id)):
                raise job_not_found(job_id)
            streams = redis.xread({key("events", job_id): start}, count=limit, block=block)
        return [
            Event(id=int(entry.partition("-")[0]), **json.loads(fields["event"]))
            for _, entries in streams
            for entry, fields in entries
        ]

    def cancel(self, job_id: str) -> Job:
        """Stop a job. One that has ended is returned as it is."""
        if not self.database.run("cancel", job=job_id):
            raise CalibrantError("job_publishing", f"job {job_id} is being published and cannot be cancelled")
        return self.get(job_id)

    def delete(self, job_id: str) -> bool:
        """Delete a job's record unless it is unfinished or its webhook is pending. Say whether it went."""
        return bool(self.database.run("delete", job=job_id))

    def ended_before(self, moment: datetime) -> Iterator[str]:
        with self.database.connection() as redis:
            jobs: list[str] = redis.zrangebyscore(key("ended"), "-inf", moment.timestamp())
        return iter(jobs)

    def is_active(self, job_id: str) -> bool:
        with self.database.connection() as redis:
            return redis.zscore(key("deadlines"), job_id) is not None

    def active_jobs(self) -> list[str]:
        """Return the ids of the jobs that are queued or running."""
        with self.database.connection() as redis:
            return list(redis.zrange(key("deadlines"), 0, -1))

    def workers(self) -> list[Worker]:
        with self.database.connection() as redis:
            names = [key("worker", worker) for worker in sorted(redis.zrange(key("workers"), 0, -1))]
            records = redis.mget(names) if names else []
        return [Worker.model_validate_json(record) for record in records if record]

    def queues(self) -> list[Queue]:
        rows = {CONTROL_QUEUE: [0, 0, 0], CALIBRATE_QUEUE: [0, 0, 0]}
        rows |= {name: counts for name, *counts in sorted(self.database.run("queues"))}
        return [
            Queue(name=name, queued=tasks - running, running=running, workers=workers)
            for name, (tasks, running, workers) in rows.items()
        ]

    def counters(self) -> Counters:
        with self.database.connection() as redis, redis.pipeline() as pipeline:
            pipeline.hgetall(key("counters"))
            for state in get_args(JobState):
                pipeline.zcard(key("jobs", "state", state))
            fields, *jobs = pipeline.execute()
        tallies = group_tallies(fields)
        return Counters.model_validate(
            {
                "jobs": dict(zip(get_args(JobState), jobs, strict=True)),
                "jobs_submitted": fields.get("submitted", 0),
                "jobs_ended": tallies["ended"],
                "tasks": group_tallies(tallies["tasks"]),
                "task_seconds": tallies["seconds"],
                "webhooks": tallies["webhooks"],
            }
        )

    def _describe(self, job_ids: list[str], *, listing: bool, specs: bool = False) -> list[Job]:
        """A listing passes over what a newer release has stored."""
        reply = json.loads(self.database.run("describe", jobs=job_ids, specs=specs))
        return [
            parse_job(job_id, stored, reply["served"])
            for job_id, stored in zip(job_ids, reply["jobs"], strict=True)
            if stored["fields"] and (is_readable(stored) or not listing)
        ]


def job_not_found(job_id: str) -> CalibrantError:
    return CalibrantError("job_not_found", f"there is no job {json.dumps(job_id[:80])}")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def _indexes(name: str | None, labels: Mapping[str, str]) -> list[str]:
    by_name = [] if name is None else [f"name:{name}"]
    return ["all", *by_name, *(f"label:{json.dumps(label)}" for label in labels.items())]
