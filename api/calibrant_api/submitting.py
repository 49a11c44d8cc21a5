"""From a request's spec to a queued job."""

import logging
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from fastapi.concurrency import run_in_threadpool

from calibrant.bodies import SubmittedJob
from calibrant.jobs.admission import admit, reads_store, with_alias_resolved
from calibrant.jobs.confinement import confine
from calibrant.jobs.records import Job
from calibrant.jobs.steps import CONTROL_QUEUE
from calibrant.record import Problem
from calibrant.sources.boundary import Boundary
from calibrant.spec import JobSpec, uris
from calibrant.spec.outlook import foresee, plugin_metrics, without_data
from calibrant.spec.parsing import parse_spec
from calibrant_api.service import Service
from calibrant_api.threads import on_machine, on_store
from calibrant_api.tokens import Caller

_log = logging.getLogger(__name__)


class Admitted(NamedTuple):
    spec: JobSpec
    boundary: Boundary | None
    warnings: list[Problem]
    model_as_given: str


async def admit_job(service: Service, caller: Caller, fields: Any) -> Admitted:
    spec = await on_machine(parse_spec)(fields)
    if spec.promote:
        caller.require_scope("promote")
    if uris.names_alias(given := spec.model):
        spec = await on_store(with_alias_resolved)(spec, service.registry, caller.require_name, caller.sees)
    boundary = caller.boundary and await on_store(confine)(
        spec, caller.boundary, service.ledger, service.store
    )
    # Whatever the process's own settings, a request never names the server's files.
    settings = service.settings.replace(allow_local_paths=False)
    pool = on_store if reads_store(spec) else on_machine
    spec = await pool(admit)(spec, settings, service.store, caller.require_name)
    warnings = [*foresee(spec, settings.default_runtime), *without_data(spec)]
    if any(metric.is_plugin for metric in spec.quality.metrics):
        warnings += plugin_metrics(spec, await run_in_threadpool(_fleets_metrics, service))
    return Admitted(spec, boundary, warnings, given)


def _fleets_metrics(service: Service) -> set[str] | None:
    planners = [each.metrics for each in service.ledger.workers() if CONTROL_QUEUE in each.queues]
    return {name for each in planners for name in each or ()} if planners and None not in planners else None


def queue_job(
    service: Service, caller: Caller, admitted: Admitted, key: str | None
) -> tuple[SubmittedJob, bool]:
    spec, boundary, warnings, given = admitted
    job, created = service.ledger.submit(
        spec, submitted_by=caller.name, boundary=boundary, idempotency_key=key, model_as_given=given
    )
    if created:
        _log.info("job_submitted", extra={"job": job.id, "model": job.name, "submitted_by": caller.name})
    return SubmittedJob(**dict(public(job)), warnings=warnings), created


def public(job: Job) -> Job:
    return job.replace(spec=job.spec and masked(job.spec))


def masked(spec: dict[str, Any]) -> dict[str, Any]:
    """Leave out a webhook's path and query, which are often what authorises a post to it."""
    if not spec.get("webhook"):
        return spec
    return spec | {"webhook": urlsplit(spec["webhook"])._replace(path="/***", query="", fragment="").geturl()}
