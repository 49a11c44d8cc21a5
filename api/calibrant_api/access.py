"""Who may call what."""

import ipaddress
import json
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.datastructures import Headers

from calibrant.errors import CalibrantError
from calibrant.jobs.records import Job
from calibrant.sources.boundary import Boundary
from calibrant.store.published import artifact_key, published_name
from calibrant.system.settings import Settings
from calibrant_api.service import Served
from calibrant_api.threads import on_store
from calibrant_api.tokens import ANYONE, Caller

Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


async def _reader(service: Served, bearer: Bearer) -> Caller:
    if not service.tokens.required:
        return ANYONE
    if caller := service.tokens.caller_with(bearer.credentials if bearer else ""):
        return caller
    fault = "this token is not known" if bearer else "this server needs a token"
    raise CalibrantError(
        "unauthorized", f"{fault}; set CALIBRANT_TOKEN, or send `Authorization: Bearer TOKEN`"
    )


Reader = Annotated[Caller, Depends(_reader)]


async def _submitter(caller: Reader) -> None:
    caller.require_scope("submit")


async def _verifier(caller: Reader, name: str) -> None:
    caller.require_scope("submit")
    caller.require_name(name)


async def _promoter(caller: Reader, name: str) -> None:
    caller.require_scope("promote")
    caller.require_name(name)


async def _downloader(request: Request, service: Served, bearer: Bearer, id: str, path: str) -> Caller:
    """A link or a frame cannot send a header."""
    given = "" if bearer else request.query_params.get("pass", "")
    return service.tokens.caller_with_pass(given, artifact_key(id, path)) or await _reader(service, bearer)


Downloader = Annotated[Caller, Depends(_downloader)]
# These go before a route's other dependencies, so that a stranger's body is never read.
READ, DOWNLOAD = [Depends(_reader)], [Depends(_downloader)]
SUBMIT, VERIFY, PROMOTE = [Depends(_submitter)], [Depends(_verifier)], [Depends(_promoter)]


async def _visible_id(service: Served, caller: Reader, id: str) -> str:
    """A job's name is in its record, or once that is gone in its manifest."""
    if caller.boundary and not (
        caller.sees(await run_in_threadpool(service.ledger.name_of, id))
        or caller.sees(await on_store(published_name)(service.store, id))
    ):
        raise no_such_job(caller.boundary, id)
    return id


def no_such_job(boundary: Boundary, job_id: str) -> CalibrantError:
    """For another model's job and for none at all, alike."""
    return boundary.refusal(f"and they have no job {json.dumps(job_id[:80])}; check the id")


VisibleId = Annotated[str, Depends(_visible_id)]


def _visible_job(service: Served, job_id: VisibleId) -> Job:
    return service.ledger.get(job_id, with_spec=False)


VisibleJob = Annotated[Job, Depends(_visible_job)]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_local_caller(headers: Headers, settings: Settings) -> None:
    """Without tokens, keep out the web pages that the user has open, whatever their names resolve to."""
    host, origin = headers.get("host", "").lower(), headers.get("origin")
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        name = ""
    if not is_loopback(name) and not {name, host} & {allowed.lower() for allowed in settings.allowed_hosts}:
        raise CalibrantError(
            "foreign_host",
            "without tokens this server answers only as localhost; set CALIBRANT_SUBMIT_TOKENS, "
            "or add the name to CALIBRANT_ALLOWED_HOSTS",
        )
    if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
        raise CalibrantError("foreign_origin", "without tokens this server refuses requests from other sites")
