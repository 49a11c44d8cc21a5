"""Uploads over HTTP."""

from collections.abc import Iterator
from pathlib import Path

from calibrant.bodies import MAX_HASHES, Hashes, Upload
from calibrant.client.transport import Transport
from calibrant.store.base import CHUNK_BYTES
from calibrant.uploads import ListedFile

_STORING_SECONDS = 3600  # The server answers only once a file of many gigabytes is in the store.


class HttpUploader:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def missing(self, hashes: list[str]) -> list[str]:
        pages = (hashes[start : start + MAX_HASHES] for start in range(0, len(hashes), MAX_HASHES))
        answers = (
            self._transport.call("POST", "/v1/uploads/missing", Hashes, json={"sha256": p}) for p in pages
        )
        return [sha256 for answer in answers for sha256 in answer.sha256]

    def put(self, content: Path | bytes, file: ListedFile) -> None:
        self._transport.call(
            "POST",
            "/v1/uploads",
            Upload,
            params={"sha256": file.sha256},
            headers={"Content-Type": "application/octet-stream"},
            body=lambda: _chunks(content) if isinstance(content, Path) else content,
            timeout=_STORING_SECONDS,
        )


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(CHUNK_BYTES), b"")
