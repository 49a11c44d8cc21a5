"""The console's own files, and signing in to it."""

import json
from importlib import resources

from fastapi import APIRouter, Response

from calibrant import __version__
from calibrant.errors import CalibrantError
from calibrant.hardware.targets import Runtime
from calibrant.record import Record
from calibrant.spec.data import AUDIO_SUFFIXES, SHARD_SUFFIXES, TEXT_SUFFIXES
from calibrant_api.access import SUBMIT, Reader
from calibrant_api.request_body import Document
from calibrant_api.service import Served
from calibrant_api.threads import on_machine
from calibrant_api.token_file import Scope

router = APIRouter(tags=["console"])

# A download goes through a sandboxed frame, and may be redirected to the store, wherever that is.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "frame-src 'self' http: https:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


class Session(Record):
    name: str
    scope: Scope
    scopes: list[Scope]
    names: list[str]
    needs_token: bool
    default_runtime: Runtime
    max_upload_size: int
    shard_suffixes: list[str]
    raw_suffixes: list[str]
    version: str


@router.get("/", include_in_schema=False)
async def get_page() -> Response:
    return await get_asset("index.html")


@router.get("/console/{name}", include_in_schema=False)
@on_machine
def get_asset(name: str) -> Response:
    for file in (resources.files("calibrant_api") / "console").iterdir():
        if file.name == name and (media_type := _MEDIA_TYPES.get(name.rpartition(".")[2])):
            return Response(
                file.read_bytes(), headers={"Content-Security-Policy": _POLICY}, media_type=media_type
            )
    raise CalibrantError("not_found", f"the console has no file {name[:200]!r}")


@router.post("/console/yaml", dependencies=SUBMIT, include_in_schema=False)
async def read_yaml(document: Document) -> dict[str, str]:
    """The form has no parser, and reads each of its boxes alone, so that a fault's line is the box's own."""
    return {"json": json.dumps(document)}


@router.get("/v1/session")
async def get_session(service: Served, caller: Reader) -> Session:
    """Say whose the token is, and what it may do."""
    return Session(
        name=caller.name,
        scope="submit" if "submit" in caller.scopes else "read",
        scopes=sorted(caller.scopes),
        names=list(caller.names),
        needs_token=service.tokens.required,
        default_runtime=service.settings.default_runtime,
        max_upload_size=service.settings.max_upload_size,
        shard_suffixes=sorted(SHARD_SUFFIXES),
        raw_suffixes=sorted(TEXT_SUFFIXES | AUDIO_SUFFIXES | {".parquet"}),
        version=__version__,
    )
