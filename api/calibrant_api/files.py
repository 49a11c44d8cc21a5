"""Answering with a published file: itself, a redirect to it, or word that the caller has it already."""

import posixpath
from itertools import chain

from fastapi import Request, Response
from fastapi.responses import RedirectResponse, StreamingResponse

from calibrant.errors import CalibrantError
from calibrant.manifest import ManifestFile
from calibrant.store.base import ObjectInfo
from calibrant.store.published import artifact_key
from calibrant.system.paths import attachment
from calibrant_api.service import Service
from calibrant_api.threads import on_store

# A report quotes names from a user's model. The sandbox gives it an origin of its own, with no network.
_PAGE_POLICY = (
    "sandbox allow-scripts; default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'self'"
)
_SHOWN_IN_PLACE = {".html": "text/html", ".log": "text/plain"}
_MEDIA_TYPES = _SHOWN_IN_PLACE | {".json": "application/json"}
FILE_RESPONSES: dict[int | str, dict[str, object]] = {
    200: {"description": "The file", "content": {"*/*": {}}},
    304: {"description": "If-None-Match names it"},
    307: {"description": "A presigned link to the file"},
}


def has_already(request: Request, *etags: str) -> bool:
    offered = ",".join(request.headers.getlist("if-none-match")).split(",")
    return not {"*", *etags}.isdisjoint(tag.strip().removeprefix("W/").strip('"') for tag in offered)


def find_file(service: Service, job: str, file: ManifestFile) -> ObjectInfo:
    stored = service.store.stat(key := artifact_key(job, file.path))
    if stored is None or stored.size != file.size:
        fault = f"has {stored.size:,} bytes instead of {file.size:,}" if stored else "is missing"
        raise CalibrantError("corrupt_object", f"{key} in the store {fault}; run the job again")
    return stored


def send_file(
    request: Request, service: Service, job: str, file: ManifestFile, filename: str, *, in_place: bool = False
) -> Response:
    stored, suffix = find_file(service, job, file), posixpath.splitext(file.path)[1]
    headers = {"ETag": f'"{file.sha256}"', "X-Calibrant-Sha256": file.sha256}
    if has_already(request, file.sha256, stored.version):  # Whoever followed a redirect kept S3's ETag.
        return Response(status_code=304, headers=headers)
    if in_place and suffix in _SHOWN_IN_PLACE:
        headers["Content-Security-Policy"] = _PAGE_POLICY
    elif not service.settings.proxy_downloads and (link := service.store.download_link(stored.key, filename)):
        return RedirectResponse(link, headers=headers)
    else:
        headers["Content-Disposition"] = attachment(filename)
    chunks = service.store.stream(stored.key)
    first = next(chunks, b"")  # Whatever is wrong with the store shows while there is still a status to set.
    return StreamingResponse(
        on_store.iterate(chain([first], chunks)),
        headers=headers | {"Content-Length": str(file.size)},
        media_type=_MEDIA_TYPES.get(suffix, "application/octet-stream"),
    )
