"""Errors as RFC 9457 problem documents."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from pydantic import BaseModel, ConfigDict, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from calibrant.catalog import EngineChoiceError
from calibrant.errors import CalibrantError, SpecError, TransientError
from calibrant.spec.parsing import explain

MEDIA_TYPE = "application/problem+json"

_STATUSES = {
    400: ("invalid_json", "invalid_cursor", "too_deep", "checksum_mismatch", "incomplete_body"),
    401: ("unauthorized",),
    403: ("forbidden", "foreign_host", "foreign_origin"),
    404: ("not_found", "job_not_found", "model_not_found", "alias_not_found", "no_engine", "not_published"),
    409: (
        *("idempotency_conflict", "job_publishing", "ambiguous_runtime", "ambiguous_part"),
        *("not_promotable", "interface_changed", "alias_moved", "nothing_to_roll_back", "job_in_use"),
        *("targets_dropped", "profiles_changed", "quality_unproven", "not_verified", "verification_failed"),
    ),
    413: ("too_large",),
    415: ("unsupported_media_type",),
    429: ("queue_full",),
}
_STATUS_OF = {code: status for status, codes in _STATUSES.items() for code in codes}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "30"}, 503: {"Retry-After": "2"}}


class ProblemDocument(BaseModel):
    model_config = ConfigDict(extra="allow")

    type: str = "about:blank"
    title: str
    status: int
    detail: str = Field(description="The cause and the fix, for people")
    code: str = Field(description="Stable, for programs")


def problem_response(error: CalibrantError, **extra: Any) -> Response:
    usual = 422 if isinstance(error, SpecError) else 503 if isinstance(error, TransientError) else 500
    status = _STATUS_OF.get(error.code, usual)
    if isinstance(error, EngineChoiceError):
        extra["available"] = error.available
    return _response(status, error.code, error.message, _HEADERS.get(status), **extra)


def _response(
    status: int, code: str, detail: str, headers: Mapping[str, str] | None, **extra: Any
) -> Response:
    detail = detail.encode(errors="backslashreplace").decode()
    document = ProblemDocument(
        title=HTTPStatus(status).phrase, status=status, detail=detail, code=code, **extra
    )
    return Response(document.model_dump_json(), status, headers, MEDIA_TYPE)


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(CalibrantError)
    async def refused(request: Request, error: CalibrantError) -> Response:
        return problem_response(error)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        faults = [fault | {"loc": fault["loc"][1:] or fault["loc"]} for fault in error.errors()]
        return problem_response(SpecError("invalid_request", explain(faults)))

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        code = HTTPStatus(error.status_code).name.lower()
        detail = f"{request.method} {request.scope['path'][:200]}: {error.detail}"
        return _response(error.status_code, code, detail, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def abandoned(request: Request, error: ClientDisconnect) -> Response:
        return problem_response(
            CalibrantError("incomplete_body", "the request's body did not arrive in full")
        )
