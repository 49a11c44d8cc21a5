"""Changing the targets of what aliases name, for one of them or for all."""

import json

from fastapi import APIRouter
from fastapi.concurrency import run_in_threadpool

from calibrant.bodies import RebuildPlan
from calibrant.errors import CalibrantError, SpecError, TransientError
from calibrant.jobs.records import Job
from calibrant.spec.names import DEFAULT_ALIAS, split_reference
from calibrant.spec.rebuild import AliasRebuild, Rebuild, plan_rebuild, rebuild_spec
from calibrant.store.index import entry_of
from calibrant.store.published import require_manifest
from calibrant_api.access import SUBMIT, Reader
from calibrant_api.request_body import Document, described_as, parse_body
from calibrant_api.service import Served, Service
from calibrant_api.submitting import Admitted, admit_job, queue_job
from calibrant_api.threads import on_store
from calibrant_api.tokens import Caller

router = APIRouter(prefix="/v1/rebuilds", tags=["releases"], dependencies=SUBMIT)


@router.post("", openapi_extra=described_as({"$ref": "#/components/schemas/Rebuild"}))
async def rebuild(service: Served, caller: Reader, document: Document) -> RebuildPlan:
    """Queue a job for each alias that is not as asked yet. Sent again, it finds those jobs and adds none."""
    wanted = parse_body(Rebuild, document)
    if wanted.promote:
        caller.require_scope("promote")
    rebuilds = []
    for each in await on_store(_aliases)(service, caller, wanted):
        try:
            rebuilds.append(each if each.error else await _rebuild(service, caller, wanted, each))
        except CalibrantError as error:
            if isinstance(error, TransientError) or not wanted.all:
                raise
            rebuilds.append(each.replace(error=error.problem))
    return RebuildPlan(rebuilds=rebuilds)


def _aliases(service: Service, caller: Caller, wanted: Rebuild) -> list[AliasRebuild]:
    if wanted.name:
        name, alias, job = split_reference(wanted.name, None, None)
        if job:
            raise SpecError("invalid_arguments", f"name an alias, or submit a job with the model job://{job}")
        caller.require_name(name)
        job = service.registry.polled(name, caller.sees).resolve(alias := alias or DEFAULT_ALIAS)
        return [AliasRebuild(name=name, alias=alias, from_job=job)]
    found = []
    for model in service.registry.summaries(caller.sees):
        found += [
            AliasRebuild(name=model.name, alias=alias, from_job=job) for alias, job in model.aliases.items()
        ]
        found += [AliasRebuild(name=model.name, alias=None, error=model.error)] if model.error else []
    return found


async def _rebuild(service: Service, caller: Caller, wanted: Rebuild, named: AliasRebuild) -> AliasRebuild:
    assert named.alias is not None
    assert named.from_job is not None
    manifest = await on_store(require_manifest)(service.store, named.from_job)
    plan = plan_rebuild(wanted, named.alias, manifest, entry_of(manifest).engines)
    if not plan.changes:
        return plan
    admitted = await admit_job(
        service, caller, fields := rebuild_spec(plan, manifest, promote=wanted.promote)
    )
    plan = plan.replace(warnings=[*plan.warnings, *admitted.warnings])
    if wanted.dry_run:
        return plan
    job = await run_in_threadpool(_queue_once, service, caller, admitted, json.dumps(fields, sort_keys=True))
    return plan.replace(job=job.id)


def _queue_once(service: Service, caller: Caller, admitted: Admitted, key: str) -> Job:
    """An earlier job stands for this one, unless it ended and left the work undone."""
    after = ""
    while True:
        job, is_new = queue_job(service, caller, admitted, f"rebuild\n{after}\n{key}")
        if is_new or not job.ended or (job.state == "succeeded" and not admitted.spec.promote):
            return job
        after = job.id
