"""Request bodies, read only after the caller's token was checked, and never past a limit."""

import json
from collections.abc import AsyncIterator
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Header, Request
from pydantic import BaseModel, ValidationError

from calibrant.errors import SpecError
from calibrant.spec.documents import read_document, read_json
from calibrant.spec.parsing import explain
from calibrant.system.limits import MAX_YAML_BODY_BYTES
from calibrant_api.service import Served
from calibrant_api.threads import on_machine

Body = TypeVar("Body", bound=BaseModel)
IdempotencyKey = Annotated[
    str | None,
    Header(max_length=255, description="A request that is repeated under its key takes effect once"),
]


async def limited(request: Request, limit: int, remedy: str) -> AsyncIterator[bytes]:
    refusal = SpecError("too_large", f"the request's body is over the limit of {limit:,} bytes; {remedy}")
    if int(request.headers.get("content-length") or 0) > limit:
        raise refusal
    size = 0
    async for chunk in request.stream():
        size += len(chunk)
        if size > limit:
            raise refusal
        yield chunk


async def _read(request: Request, service: Served, blank: bytes) -> Any:
    if "yaml" in request.headers.get("content-type", ""):
        # YAML is a thousand times slower to read than JSON.
        chunks = limited(request, min(MAX_YAML_BODY_BYTES, service.settings.max_body_size), "send it as JSON")
        return await on_machine(read_document)(b"".join([chunk async for chunk in chunks]))
    chunks = limited(request, service.settings.max_body_size, "name shards by a prefix or a glob")
    try:
        return await on_machine(read_json)(b"".join([chunk async for chunk in chunks]) or blank)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise SpecError(
            "invalid_json", f"the body is not JSON ({error}); for YAML, send Content-Type: application/yaml"
        ) from None


async def _document(request: Request, service: Served) -> Any:
    return await _read(request, service, b"")


async def _optional_document(request: Request, service: Served) -> Any:
    return await _read(request, service, b"{}")


Document = Annotated[Any, Depends(_document)]
OptionalDocument = Annotated[Any, Depends(_optional_document)]


def parse_body(kind: type[Body], document: Any) -> Body:
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        raise SpecError("invalid_request", explain(error.errors(), kind)) from None


def described_as(
    schema: dict[str, Any], media_type: str = "application/json", *, required: bool = True
) -> dict[str, Any]:
    """Return the OpenAPI description of a body that a route reads by itself."""
    return {"requestBody": {"required": required, "content": {media_type: {"schema": schema}}}}
