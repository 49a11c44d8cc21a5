"""A store in an S3 bucket.

boto3 retries requests but not the reading of a body, so a dropped body is resumed here from the byte it
reached. Every later request for an object carries If-Match, so that two versions are never spliced.
"""

import hashlib
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from boto3.s3.transfer import TransferConfig
from botocore import exceptions
from urllib3.exceptions import HTTPError

from calibrant.errors import CalibrantError, TransientError
from calibrant.store.base import CHUNK_BYTES, ObjectInfo, ReadRange, Store, source_changed
from calibrant.store.s3_client import explained, link_signer, s3_client, status_of
from calibrant.system.paths import attachment
from calibrant.system.retry import Backoff

PART_BYTES = 16 << 20
_PARALLEL_PARTS = 8
_BODY_ATTEMPTS = 5
_LINK_SECONDS = 900
_DROPPED = (
    exceptions.ResponseStreamingError,
    exceptions.IncompleteReadError,
    exceptions.ReadTimeoutError,
    HTTPError,
)
_UPLOAD = TransferConfig(multipart_threshold=4 * PART_BYTES, multipart_chunksize=PART_BYTES)
_COPY = TransferConfig(multipart_threshold=1 << 30, multipart_chunksize=1 << 28)


@dataclass
class _Reading:
    """What is known of an object. The first response fills in the rest."""

    key: str
    version: str | None = None
    size: int | None = None
    sha256: str | None = None


class S3Store(Store):
    def __init__(self, bucket: str, prefix: str = "") -> None:
        self.bucket = bucket
        self.prefix = f"{prefix.strip('/')}/" if prefix.strip("/") else ""

    def stat(self, key: str) -> ObjectInfo | None:
        with explained(self._uri(key)):
            try:
                head = s3_client().head_object(**self._at(key))
            except exceptions.ClientError as error:
                if status_of(error) == 404:
                    return None
                raise
        modified = head["LastModified"].timestamp()
        return ObjectInfo(
            key=key, size=head["ContentLength"], version=head["ETag"].strip('"'), modified=modified
        )

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        # Not every S3 service lists in key order.
        return iter(sorted(self.scan(prefix), key=lambda info: info.key))

    def scan(self, prefix: str) -> Iterator[ObjectInfo]:
        with explained(self._uri(prefix)):
            pages = s3_client().get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self.bucket, Prefix=self.prefix + prefix):
                for item in page.get("Contents", []):
                    yield ObjectInfo(
                        key=item["Key"].removeprefix(self.prefix),
                        size=item["Size"],
                        version=item["ETag"].strip('"'),
                        modified=item["LastModified"].timestamp(),
                    )

    def read(self, key: str) -> bytes:
        for _ in range(_BODY_ATTEMPTS):
            reading = _Reading(key)
            content = b"".join(self._chunks(reading))
            if reading.sha256 in (None, hashlib.sha256(content).hexdigest()):
                return content
        raise TransientError("corrupt_object", f"{self._uri(key)} does not match its SHA-256")

    def stream(self, key: str) -> Iterator[bytes]:
        return self._chunks(_Reading(key))

    @contextmanager
    def local_copy(self, key: str, scratch: Path, version: str | None = None) -> Iterator[Path]:
        scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            path = Path(folder, "object")
            self._download(_Reading(key, version), path)
            yield path

    def range_reader(self, key: str, version: str | None = None) -> ReadRange:
        # In one piece, since joining small ones would copy every byte again.
        return lambda start, stop: b"".join(self._chunks(_Reading(key, version), start, stop, whole=True))

    def write(self, key: str, content: bytes | Path) -> None:
        with explained(self._uri(key)):
            if isinstance(content, Path):
                s3_client().upload_file(str(content), **self._at(key), Config=_UPLOAD)
            else:
                self._put(key, content)

    def create(self, key: str, content: bytes) -> bool:
        with explained(self._uri(key)):
            try:
                self._put(key, content, IfNoneMatch="*")
                return True
            except exceptions.ClientError as error:
                if status_of(error) != 412:
                    raise
        # The write that got there first may be our own, retried after its answer was lost.
        return self.read(key) == content

    def copy(self, source: str, destination: str) -> None:
        with explained(self._uri(source)):
            origin: Any = self._at(source)
            s3_client().copy(origin, **self._at(destination), Config=_COPY)

    def delete(self, key: str) -> None:
        with explained(self._uri(key)):
            s3_client().delete_object(**self._at(key))

    def check(self) -> None:
        with explained(self._uri("")):
            s3_client(hasty=True).list_objects_v2(Bucket=self.bucket, Prefix=self.prefix, MaxKeys=1)

    def download_link(self, key: str, filename: str) -> str:
        parameters = self._at(key) | {"ResponseContentDisposition": attachment(filename)}
        with explained(self._uri(key)):
            signer = link_signer(self.bucket)
            return signer.generate_presigned_url("get_object", parameters, ExpiresIn=_LINK_SECONDS)

    def _at(self, key: str) -> dict[str, Any]:
        return {"Bucket": self.bucket, "Key": self.prefix + key}

    def _uri(self, key: str) -> str:
        return f"s3://{self.bucket}/{self.prefix}{key}"

    def _put(self, key: str, content: bytes, **conditions: Any) -> None:
        metadata = {"calibrant-sha256": hashlib.sha256(content).hexdigest()}
        s3_client().put_object(**self._at(key), Body=content, Metadata=metadata, **conditions)

    def _download(self, reading: _Reading, path: Path) -> None:
        abandoned = threading.Event()

        def save(start: int, chunks: Iterator[bytes]) -> None:
            with path.open("r+b") as file:
                file.seek(start)
                for chunk in chunks:
                    if abandoned.is_set():
                        return
                    file.write(chunk)

        # The first part's answer gives the size, so a small object costs one request.
        first = self._chunks(reading, 0, PART_BYTES)
        head = next(first, b"")
        path.write_bytes(head)
        with ThreadPoolExecutor(_PARALLEL_PARTS - 1) as pool:
            starts = range(PART_BYTES, reading.size or 0, PART_BYTES)
            parts = [
                pool.submit(save, start, self._chunks(reading, start, start + PART_BYTES)) for start in starts
            ]
            try:
                save(len(head), first)
                for part in parts:
                    part.result()
            finally:
                abandoned.set()
                pool.shutdown(cancel_futures=True)

    def _chunks(
        self, reading: _Reading, start: int = 0, stop: int | None = None, *, whole: bool = False
    ) -> Iterator[bytes]:
        backoff = Backoff(tries=_BODY_ATTEMPTS)
        while reading.size is None or start < min(stop or reading.size, reading.size):
            with explained(self._uri(reading.key)):
                body = self._open(reading, start, stop)
                if body is None:
                    return
                try:
                    with closing(body):
                        for chunk in body.iter_chunks(PART_BYTES if whole else CHUNK_BYTES):
                            start += len(chunk)
                            backoff.reset()
                            yield chunk
                    return
                except exceptions.FlexibleChecksumError:
                    # What was yielded is wrong, so there is nothing to resume from.
                    raise TransientError(
                        "corrupt_object", f"{self._uri(reading.key)} arrived damaged"
                    ) from None
                except _DROPPED as error:
                    if not backoff.wait():
                        message = f"S3 keeps dropping {self._uri(reading.key)}: {error}"
                        raise TransientError("store_unavailable", message) from None

    def _open(self, reading: _Reading, start: int, stop: int | None) -> Any:
        """Return the body of a range, or None if the object is empty."""
        request = self._at(reading.key)
        request["Range"] = f"bytes={start}-{'' if stop is None else stop - 1}"
        if reading.version:
            request["IfMatch"] = f'"{reading.version}"'
        try:
            response = s3_client().get_object(**request)
        except exceptions.ClientError as error:
            if status_of(error) == 404 and reading.version:
                raise source_changed(self._uri(reading.key)) from None
            if status_of(error) != 416:
                raise
            empty = self.stat(reading.key)
            if empty is None or empty.size or reading.version not in (None, empty.version):
                raise source_changed(self._uri(reading.key)) from None
            return None
        version, sent = response["ETag"].strip('"'), response.get("ContentRange")
        if reading.version not in (None, version):
            response["Body"].close()
            raise source_changed(self._uri(reading.key))
        if start and not sent:
            response["Body"].close()
            raise CalibrantError("store_error", f"the S3 service of {self._uri(reading.key)} ignores ranges")
        reading.version = version
        reading.size = int(sent.rpartition("/")[2]) if sent else response["ContentLength"]
        reading.sha256 = {k.lower(): v for k, v in response["Metadata"].items()}.get("calibrant-sha256")
        return response["Body"]
