"""Submitting, listing and cancelling jobs."""

import json
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from fastapi.concurrency import run_in_threadpool

from calibrant.bodies import JobBatch, JobPreview, SubmittedJob
from calibrant.errors import CalibrantError, SpecError
from calibrant.jobs.records import Job, JobPage, JobState
from calibrant.spec.engines import request_engines
from calibrant_api.access import SUBMIT, Reader, VisibleId, VisibleJob
from calibrant_api.problems import problem_response
from calibrant_api.request_body import Document, IdempotencyKey, described_as
from calibrant_api.service import Served, Service
from calibrant_api.submitting import Admitted, admit_job, masked, public, queue_job
from calibrant_api.tokens import Caller

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

_SPEC = {"$ref": "#/components/schemas/JobSpec"}
_BATCH = {"type": "object", "required": ["jobs"], "properties": {"jobs": {"type": "array", "items": _SPEC}}}

Filter = Annotated[str | None, Query(max_length=256)]


@router.post("", status_code=202, dependencies=SUBMIT, openapi_extra=described_as(_SPEC))
async def submit_job(
    service: Served,
    caller: Reader,
    document: Document,
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> SubmittedJob:
    admitted = await admit_job(service, caller, document)
    job, created = await run_in_threadpool(queue_job, service, caller, admitted, idempotency_key or None)
    response.headers["Location"] = f"/v1/jobs/{job.id}"
    response.headers["Idempotent-Replayed"] = "false" if created else "true"
    return job


@router.post(
    "/batch",
    status_code=202,
    dependencies=SUBMIT,
    response_model=JobBatch,
    openapi_extra=described_as(_BATCH),
)
async def submit_batch(
    service: Served, caller: Reader, document: Document, idempotency_key: IdempotencyKey = None
) -> JobBatch | Response:
    """If any spec is wrong, no job is queued. A batch that was cut short can be repeated under its key."""
    if not isinstance(document, dict) or list(document) != ["jobs"] or not isinstance(document["jobs"], list):
        raise SpecError("invalid_request", 'a batch is {"jobs": [spec, ...]}')
    if len(document["jobs"]) > (limit := service.settings.max_batch_jobs):
        raise SpecError("too_large", f"a batch may hold {limit:,} jobs; send several")
    specs = []
    for number, fields in enumerate(document["jobs"]):
        try:
            specs.append(await admit_job(service, caller, fields))
        except CalibrantError as error:
            raise type(error)(error.code, f"jobs[{number}]: {error}") from None
    return await run_in_threadpool(_submit_all, service, caller, specs, idempotency_key)


def _submit_all(
    service: Service, caller: Caller, specs: list[Admitted], idempotency_key: str | None
) -> JobBatch | Response:
    jobs: list[SubmittedJob] = []
    for number, spec in enumerate(specs):
        # No header can hold a line break, so these keys never meet a single job's.
        key = f"{idempotency_key}\n{number}" if idempotency_key else None
        try:
            jobs.append(queue_job(service, caller, spec, key)[0])
        except CalibrantError as error:
            return problem_response(error, submitted=[job.id for job in jobs])
    return JobBatch(jobs=jobs)


@router.post("/preview", dependencies=SUBMIT, openapi_extra=described_as(_SPEC))
async def preview_job(service: Served, caller: Reader, document: Document) -> JobPreview:
    """Refuse a spec as submitting would, or say what it would build. Nothing is queued."""
    spec, _, warnings, _ = await admit_job(service, caller, document)
    engines = request_engines(spec, service.settings.default_runtime)
    return JobPreview(name=spec.model_name, engines=engines, warnings=warnings)


@router.get("")
def list_jobs(
    service: Served,
    caller: Reader,
    label: Annotated[list[str], Query(default_factory=list, max_length=64, description="key=value")],
    name: Filter = None,
    state: JobState | None = None,
    search: Filter = None,
    cursor: Filter = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
) -> JobPage:
    """The jobs that meet every filter, newest first. `search` looks for a part of the name or the id."""
    if wrong := [pair for pair in label if "=" not in pair]:
        raise SpecError("invalid_request", f"label takes key=value, not {wrong[0][:100]!r}")
    labels = dict(pair.split("=", 1) for pair in label)
    if len(labels) < len(set(label)):  # No job has two values for one key.
        return JobPage(jobs=[])
    among = caller.names if caller.boundary else None
    return service.ledger.list_jobs(
        name=name, labels=labels, state=state, search=search, among=among, cursor=cursor, limit=limit
    )


@router.get("/{id}")
def get_job(service: Served, job_id: VisibleId) -> Job:
    return public(service.ledger.get(job_id))


@router.get("/{id}/spec")
def get_spec(service: Served, job: VisibleJob) -> dict[str, Any]:
    """Only the fields that were set, to be edited and submitted again."""
    return masked(json.loads(service.ledger.spec(job.id) or "{}"))


@router.post("/{id}/cancel", dependencies=SUBMIT)
def cancel_job(service: Served, job: VisibleJob) -> Job:
    """A job that has already ended is returned as it is."""
    return public(service.ledger.cancel(job.id))
