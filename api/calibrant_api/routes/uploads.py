"""Files sent by clients, stored by content."""

import errno
import hashlib
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, Request

from calibrant.bodies import Hashes, MissingUploads, Upload
from calibrant.errors import SpecError, TransientError
from calibrant.record import Sha256
from calibrant.sources.uploads import ListedFile, StoreUploader, receipt_key
from calibrant.spec import uris
from calibrant.store.base import CHUNK_BYTES
from calibrant.system.held_folder import held_folder
from calibrant.system.paths import check_inside
from calibrant_api.access import SUBMIT, Reader
from calibrant_api.request_body import Document, described_as, limited, parse_body
from calibrant_api.service import Served
from calibrant_api.threads import on_machine, on_store, on_upload

router = APIRouter(prefix="/v1/uploads", tags=["uploads"], dependencies=SUBMIT)

_FILE = described_as({"type": "string", "format": "binary"}, "application/octet-stream")


@router.post("", status_code=201, openapi_extra=_FILE)
async def upload_file(
    request: Request,
    service: Served,
    caller: Reader,
    name: Annotated[str | None, Query(description="Such as 000.npz; it gives a shard's format")] = None,
    sha256: Annotated[Sha256 | None, Query(description="Refuse the file unless it has this hash")] = None,
) -> Upload:
    """The body is the file itself."""
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        raise SpecError(
            "unsupported_media_type",
            "send the file itself as the body: curl -X POST -T model.onnx 'URL/v1/uploads?name=model.onnx'",
        )
    if name is not None:
        check_inside(name)
    settings = service.settings
    try:
        with held_folder(settings.scratch_root / "uploads") as folder:
            path = folder / "content"
            file = await _receive(request, path, settings.max_upload_size)
            if sha256 not in (None, file.sha256):
                raise SpecError(
                    "checksum_mismatch", "the file does not match its SHA-256; was it being written?"
                )
            address = uris.UploadAddress(file.sha256, name or "file")
            await on_upload(service.store.write)(address.key, path)
            if caller.boundary:
                await on_upload(service.store.write)(receipt_key(file.sha256, caller.name), b"")
    except OSError as error:
        code = "disk_full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "system_error"
        raise TransientError(
            code, f"the server cannot hold the upload in CALIBRANT_SCRATCH: {error.strerror}"
        ) from None
    return Upload(uri=address.uri, sha256=file.sha256, size=file.size)


@router.post("/missing", openapi_extra=described_as(Hashes.model_json_schema()))
@on_store
def find_missing(service: Served, caller: Reader, document: Document) -> MissingUploads:
    """Of these hashes, those whose files have to be uploaded."""
    asked = parse_body(Hashes, document)
    uploader = StoreUploader(service.store, service.settings.keep_uploads_days)
    missing = uploader.missing(asked.sha256, caller.name if caller.boundary else None)
    return MissingUploads(sha256=missing, max_size=service.settings.max_upload_size)


async def _receive(request: Request, path: Path, limit: int) -> ListedFile:
    digest, pending = hashlib.sha256(), bytearray()
    with path.open("wb") as file:

        def flush() -> None:
            digest.update(pending)
            file.write(pending)
            pending.clear()

        async for chunk in limited(request, limit, "put the file in S3, or raise CALIBRANT_MAX_UPLOAD_SIZE"):
            pending += chunk
            if len(pending) >= CHUNK_BYTES:
                await on_machine(flush)()
        flush()
        return ListedFile(sha256=digest.hexdigest(), size=file.tell())
