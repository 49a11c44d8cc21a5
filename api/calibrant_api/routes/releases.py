"""Moving aliases and withdrawing jobs. Nothing here needs Redis."""

import logging
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request

from calibrant.bodies import AliasChange, AliasReturn, AliasTarget, Change
from calibrant.releases import Release
from calibrant.spec.names import check_alias
from calibrant.store.releasing import Releaser, expecting
from calibrant_api.access import PROMOTE, Reader
from calibrant_api.request_body import IdempotencyKey, OptionalDocument, described_as, parse_body
from calibrant_api.service import Served
from calibrant_api.threads import on_store

router = APIRouter(prefix="/v1/models/{name}", tags=["releases"], dependencies=PROMOTE)
_log = logging.getLogger(__name__)


async def _releaser(
    request: Request,
    service: Served,
    caller: Reader,
    name: str,
    document: OptionalDocument,
    idempotency_key: IdempotencyKey = None,
) -> Releaser:
    whole = idempotency_key and ascii(
        [idempotency_key, caller.name, request.method, request.url.path, document]
    )
    return Releaser(service.registry, name, caller.name, request=whole or None, visible=caller.sees)


Releasing = Annotated[Releaser, Depends(_releaser)]


def _taking(kind: type[Change]) -> dict[str, Any]:
    return described_as(kind.model_json_schema(), required=kind is AliasTarget)


@router.put("/aliases/{alias}", openapi_extra=_taking(AliasTarget))
@on_store
def promote(releaser: Releasing, alias: str, document: OptionalDocument) -> Release:
    body = parse_body(AliasTarget, document)
    job, guard = body.job.strip().removeprefix("job://"), expecting(body.previous)
    terms = body.model_dump(include={"force", "require_verified"})
    return _logged(releaser.noting(body.note).promote(check_alias(alias), job, guard, **terms))


@router.post("/aliases/{alias}/rollback", openapi_extra=_taking(AliasReturn))
@on_store
def roll_back(releaser: Releasing, alias: str, document: OptionalDocument) -> Release:
    """Each rollback goes one promotion further back, past jobs that are withdrawn."""
    body = parse_body(AliasReturn, document)
    noted, guard = releaser.noting(body.note), expecting(body.previous)
    return _logged(noted.rollback(check_alias(alias), guard, to=body.job, force=body.force))


@router.delete("/aliases/{alias}", openapi_extra=_taking(AliasChange))
@on_store
def remove_alias(releaser: Releasing, alias: str, document: OptionalDocument) -> Release:
    body = parse_body(AliasChange, document)
    return _logged(releaser.noting(body.note).unalias(check_alias(alias), expecting(body.previous)))


@router.put("/withdrawn/{job}", openapi_extra=_taking(Change))
@on_store
def withdraw(releaser: Releasing, job: str, document: OptionalDocument) -> Release:
    """From then on, only a request that names the job gets it."""
    return _logged(releaser.noting(parse_body(Change, document).note).withdraw(job))


@router.delete("/withdrawn/{job}", openapi_extra=_taking(Change))
@on_store
def restore(releaser: Releasing, job: str, document: OptionalDocument) -> Release:
    return _logged(releaser.noting(parse_body(Change, document).note).withdraw(job, undo=True))


def _logged(release: Release) -> Release:
    fields = release.model_dump(
        include={"number", "action", "alias", "job", "previous", "submitted_by", "forced"}
    )
    _log.info("release", extra=fields | {"model": release.name})
    return release
