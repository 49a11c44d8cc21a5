"""The state of the fleet and of this server."""

import logging
from collections.abc import Callable

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from calibrant.bodies import Fleet
from calibrant.errors import CalibrantError, TransientError
from calibrant.jobs.fleet_store import fleet_store
from calibrant.jobs.records import Worker
from calibrant.store.identity import read_identity
from calibrant_api.access import Reader
from calibrant_api.service import Served, Service
from calibrant_api.threads import on_probe
from calibrant_api.tokens import Caller

router = APIRouter(tags=["operation"])
_log = logging.getLogger(__name__)


@router.get("/v1/workers")
def list_workers(service: Served, caller: Reader) -> Fleet:
    workers = [_as_seen(service, caller, worker) for worker in service.ledger.workers()]
    return Fleet(workers=workers, queues=service.ledger.queues())


def _as_seen(service: Service, caller: Caller, worker: Worker) -> Worker:
    if caller.boundary is None:
        return worker
    if worker.job and not caller.sees(service.ledger.name_of(worker.job)):
        worker = worker.replace(job=None, task=None)
    # A problem may quote the failure of anyone's job.
    message = "the cause is in the worker's log, and is shown to tokens without names"
    return worker.replace(problem=worker.problem and worker.problem.replace(message=message))


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz")
async def check_alive() -> dict[str, str]:
    """The process answers. Restarting it would not bring back Redis or the store, so they are not asked."""
    return {"status": "ok"}


@router.head("/readyz", include_in_schema=False)
@router.get("/readyz")
@on_probe
def check_ready(service: Served) -> dict[str, str]:
    """Redis takes writes, and the store answers and is the fleet's, now."""
    checks = {"Redis": service.ledger.ping, "the store": service.store.check}
    failing = [name for name, check in checks.items() if not _passes(check)]
    if not failing and not _passes(lambda: _require_fleets_store(service)):
        failing = ["the store"]
    if failing:
        # No token is needed here, so addresses go only to the log.
        raise TransientError(
            "not_ready", f"{' and '.join(failing)} cannot be used; the server's log says why"
        )
    return {"status": "ready"}


@router.get("/metrics", response_class=PlainTextResponse)
def get_metrics(request: Request) -> Response:
    return Response(request.app.state.metrics.render(), media_type="text/plain; version=0.0.4")


def _require_fleets_store(service: Service) -> None:
    if declared := fleet_store(service.ledger.database):
        declared.require(read_identity(service.store), service.settings)


def _passes(check: Callable[[], None]) -> bool:
    try:
        check()
    except CalibrantError as error:
        _log.warning("not_ready", extra={"code": error.code, "cause": error.message})
        return False
    return True
