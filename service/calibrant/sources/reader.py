"""A job's models and shards: found, pinned to a version, and lent as local files or as streams."""

import fnmatch
import glob
import io
import posixpath
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from pydantic import ValidationError

from calibrant.errors import CalibrantError, TransientError
from calibrant.record import Record
from calibrant.sources.datasets import NamedFiles, check_list_size, local_addresses, names_files
from calibrant.sources.fence import Fence
from calibrant.sources.hub import Hub
from calibrant.sources.ranged_file import RangedFile
from calibrant.sources.uploads import FolderListing
from calibrant.spec import JobSpec, uris
from calibrant.spec.data import SHARD_SUFFIXES
from calibrant.store import open_store
from calibrant.store.base import ObjectInfo, ReadRange, Store, not_found
from calibrant.store.local_files import file_version, find_files, lend
from calibrant.system.hashing import file_sha256
from calibrant.system.limits import MAX_LISTING_BYTES
from calibrant.system.paths import is_hidden, is_unicode, side_file_path
from calibrant.system.settings import Settings

_THREADS = 8


class SourceFile(Record):
    uri: str
    name: str  # Short, for messages. It ends with the file's own name, which a lent copy may not have.
    size: int
    version: str
    content_sha256: str | None = None  # Of a file that the job made itself.

    @property
    def sha256(self) -> str | None:
        """The content's hash, where it is known without reading the file."""
        upload = uris.parse_upload(self.uri)
        return upload.sha256 if upload else self.content_sha256


class Sources:
    """Only `pin` and `expand` turn an address into files, so a job's `fence` is kept there."""

    def __init__(self, store: Store, settings: Settings, fence: Fence | None = None) -> None:
        self._store = store
        self._settings = settings
        self._fence = fence
        self._hub = Hub(settings)
        self._listed: dict[str, list[SourceFile]] = {}  # Planning asks for a location several times.

    def check(self, uri: str) -> None:
        """Refuse an address that the job may not read, before anything shows whether it exists."""
        uris.check_allowed(uri, self._settings)
        if self._fence:
            self._fence.check(uri)

    def pin(self, uri: str) -> SourceFile:
        """Return one file at its present version."""
        self.check(uri)
        if uris.is_local(uri):
            path = Path(uri).absolute()
            if path.is_dir():
                raise CalibrantError("not_found", f"{uri} is a folder, where a file is needed")
            if not path.is_file():
                raise not_found(uri)
            return _local_source(path, path.name)
        if source := self._find_object(uri):
            return source
        raise not_found(uri)

    def expand(self, locations: list[str]) -> list[SourceFile]:
        """Return the files that files, folders, prefixes and globs stand for, each once, in order of URI."""
        limit = self._settings.max_shards
        found: dict[str, SourceFile] = {}
        for uri in locations:
            self.check(uri)
            matches = self._listed[uri] = self._listed.get(uri) or list(islice(self._matches(uri), limit + 1))
            if not matches:
                raise CalibrantError("no_data", f"there are no files at {uri}")
            found |= {source.uri: source for source in matches}
            if len(found) > limit:
                raise _too_many(uri, limit)
        return [found[uri] for uri in sorted(found)]

    def folder(self, uri: str) -> dict[str, SourceFile] | None:
        """Return a folder's files by their paths in it. None for a file, and where there is nothing."""
        self.check(uri)
        if uris.is_local(uri):
            root = Path(uri).absolute()
            return (
                {Path(f.uri).relative_to(root).as_posix(): f for f in self._matches(uri)}
                if root.is_dir()
                else None
            )
        if not uri.endswith("/") and (uri.lower().endswith(".onnx") or self._find_object(uri)):
            return None
        files = list(islice(self._matches(f"{uri.rstrip('/')}/"), self._settings.max_shards))
        # An uploaded file has its own hash in its address, and one of the Hub its commit.
        if upload := uris.parse_upload(uri):
            return {file.name.removeprefix(upload.name): file for file in files} or None
        return {file.uri.split("/", uri.rstrip("/").count("/") + 1)[-1]: file for file in files} or None

    def expand_for(self, spec: JobSpec, locations: list[str]) -> list[SourceFile]:
        """The same, with a dataset or a list of paths as the files that it names."""
        found = self.expand([uri for uri in locations if not names_files(uri, spec)])
        for uri in (each for each in locations if names_files(each, spec)):
            named = NamedFiles(self._addresses, self._list_bytes).of(uri, spec)
            if len(found) + len(named) > self._settings.max_shards:
                raise _too_many(uri, self._settings.max_shards)
            with ThreadPoolExecutor(_THREADS) as pool:
                pinned = zip(named, pool.map(self.pin, named.values()), strict=True)
                found += [file.replace(name=f"{posixpath.basename(uri)}/{path}") for path, file in pinned]
        return found

    def _addresses(self, uri: str) -> list[str]:
        """None where the job may not look, since a dataset often names a folder of another machine."""
        try:
            self.check(uri)
        except TransientError:
            raise
        except CalibrantError:
            return []
        return local_addresses(uri) if uris.is_local(uri) else [each.uri for each in self._matches(uri)]

    def _list_bytes(self, uri: str) -> bytes:
        return self.list_bytes(self.pin(uri))

    def list_bytes(self, file: SourceFile) -> bytes:
        check_list_size(file.uri, file.size)
        with tempfile.TemporaryDirectory() as scratch, self.local_copy(file, Path(scratch)) as path:
            return path.read_bytes()

    def beside(self, source: SourceFile, relative: str) -> SourceFile:
        """Return a file in the same folder as `source`, or below it."""
        path = side_file_path(relative)
        if uris.parse_upload(source.uri):
            raise CalibrantError(
                "not_found", f'{source.name} needs "{path}"; upload that too and name it in model_files'
            )
        return self.pin(f"{source.uri.rpartition('/')[0]}/{path}")

    def local_copy(self, source: SourceFile, scratch: Path) -> AbstractContextManager[Path]:
        """Lend the file for reading; raise `source_changed` unless it is still as it was pinned."""
        uris.check_allowed(source.uri, self._settings)
        if uris.is_local(source.uri):
            return lend(Path(source.uri), source.version, source.uri)
        if upload := uris.parse_upload(source.uri):
            return self._verified_copy(upload, scratch)
        if address := uris.parse_hub(source.uri):
            return self._hub.local_copy(address, scratch)
        store, key = self._locate(source.uri)
        return store.local_copy(key, scratch, source.version)

    def open(
        self, source: SourceFile, scratch: Path, *, whole: bool = True
    ) -> AbstractContextManager[Path | BinaryIO]:
        """Like `local_copy`, but a remote file is lent as a seekable stream, and takes no room on disk.

        What was read is certain only once the context has been left. Without `whole`, a large upload is not
        read to its end for the sake of its hash, unless the reader finds fault with it.
        """
        uris.check_allowed(source.uri, self._settings)
        read_range = None
        if upload := uris.parse_upload(source.uri):
            read_range = self._store.range_reader(upload.key)  # At any version: it may be uploaded again.
        elif not (uris.is_local(source.uri) or uris.parse_hub(source.uri)):
            store, key = self._locate(source.uri)
            read_range = store.range_reader(key, source.version)
        return _streamed(source, read_range, whole) if read_range else self.local_copy(source, scratch)

    @contextmanager
    def _verified_copy(self, upload: uris.UploadAddress, scratch: Path) -> Iterator[Path]:
        with self._store.local_copy(upload.key, scratch) as path:
            if file_sha256(path) != upload.sha256:
                raise _corrupt(upload.uri)
            yield path

    def _locate(self, uri: str) -> tuple[Store, str]:
        if uri.startswith(uris.STORE):
            return self._store, uri.removeprefix(uris.STORE)
        if uri.startswith(uris.S3):
            bucket, _, key = uri.removeprefix(uris.S3).partition("/")
            return open_store(uris.S3 + bucket), key
        raise CalibrantError("invalid_source", f"{uri} names a job, which can only stand for a model")

    def _find_object(self, uri: str) -> SourceFile | None:
        if upload := uris.parse_upload(uri):
            info = self._store.stat(upload.key)
            return _uploaded_source(upload, info.size) if info else None
        if address := uris.parse_hub(uri):
            return next((file for path, file in self._on_hub(address).items() if path == address.path), None)
        store, key = self._locate(uri)
        info = store.stat(key) if key and not key.endswith("/") else None
        return _stored_source(uri, posixpath.basename(key), info) if info else None

    def _matches(self, uri: str) -> Iterator[SourceFile]:
        upload = uris.parse_upload(uri)
        if uris.is_local(uri):
            base, paths = find_files(str(Path(uri).absolute()))
            yield from (
                _local_source(path, path.relative_to(base).as_posix())
                for path in filter(_can_be_named, paths)
            )
        elif upload and upload.is_folder:
            files = self._listing(upload).files
            if self._fence:
                self._fence.check_listed(uri, {name: file.sha256 for name, file in files.items()})
            for name, file in files.items():
                yield _uploaded_source(uris.UploadAddress(file.sha256, upload.name + name), file.size)
        elif upload:
            yield self.pin(uri)
        elif address := uris.parse_hub(uri):
            yield from (file for path, file in self._on_hub(address).items() if not is_hidden(path))
        elif source := self._find_object(uri):
            yield source
        else:
            found = self._objects_under(uri)
            yield from (each for each in found if not self._fence or self._fence.allows(each.uri))

    def _on_hub(self, address: uris.HubAddress) -> dict[str, SourceFile]:
        return {
            each.path: SourceFile(uri=each.uri, name=each.path, size=size, version=each.revision)
            for each, size in self._hub.files(address).items()
        }

    def _listing(self, upload: uris.UploadAddress) -> FolderListing:
        refusal = CalibrantError("invalid_source", f"{upload.uri} is not an uploaded folder listing")
        if self.pin(upload.uri).size > MAX_LISTING_BYTES:
            raise refusal
        try:
            return FolderListing.model_validate_json(self._store.read(upload.key))
        except ValidationError:
            raise refusal from None

    def _objects_under(self, uri: str) -> Iterator[SourceFile]:
        store, key = self._locate(uri)
        root = uri.removesuffix(key) if key or uri.endswith("/") else f"{uri}/"
        folder = f"{key.rstrip('/')}/" if key else ""
        pattern: list[str] = []
        if glob.has_magic(key) and next(store.scan(folder), None) is None:
            folder = re.sub(r"[^/]*[*?\[].*", "", key)
            pattern = key.removeprefix(folder).rstrip("/").split("/")
        shown = posixpath.basename(folder.rstrip("/"))
        for info in store.scan(folder):
            below = info.key.removeprefix(folder)
            is_marker = not below or below.endswith("/")  # Consoles write an empty object for a folder.
            if not is_marker and not is_hidden(below) and _selects(pattern, below.split("/")):
                yield _stored_source(root + info.key, posixpath.join(shown, below), info)


@contextmanager
def _streamed(source: SourceFile, read_range: ReadRange, whole: bool) -> Iterator[BinaryIO]:
    def fetch(start: int, stop: int) -> bytes:
        if len(content := read_range(start, stop)) != stop - start:
            raise _corrupt(source.uri)
        return content

    def check(*, with_hash: bool) -> None:
        if ranged.failure:
            raise ranged.failure
        if with_hash and source.sha256 and ranged.sha256() != source.sha256:
            raise _corrupt(source.uri)

    ranged = RangedFile(fetch, source.size, hashed=bool(source.sha256))
    with io.BufferedReader(ranged) as file:
        check(with_hash=ranged.is_held)
        try:
            yield file
        except Exception as error:
            # The store's fault explains whatever the reader made of the bytes.
            check(with_hash=isinstance(error, CalibrantError) and not isinstance(error, TransientError))
            raise
        check(with_hash=whole)


def _too_many(uri: str, limit: int) -> CalibrantError:
    message = f"{uri} brings the job past {limit:,} files; use fewer, or pack them into larger shards"
    return CalibrantError("too_many_shards", message)


def _corrupt(uri: str) -> TransientError:
    return TransientError("corrupt_object", f"{uri} does not match its SHA-256 or its size")


def _selects(pattern: list[str], parts: list[str]) -> bool:
    """Match as a shell does, `**` included. A folder that matches brings all that is in it."""
    reached = {0}  # How many parts the pattern so far can stand for. Backtracking would be exponential.
    for piece in pattern:
        if piece == "**":
            reached = set(range(min(reached), len(parts)))
        else:
            reached = {at + 1 for at in reached if at < len(parts) and fnmatch.fnmatchcase(parts[at], piece)}
        if not reached:
            return False
    return True


def _can_be_named(path: Path) -> bool:
    """A name that is not Unicode cannot be recorded. That matters only if the file could be a shard."""
    if is_unicode(str(path)):
        return True
    if path.suffix.lower() in SHARD_SUFFIXES:
        raise CalibrantError("invalid_source", f"the name of {str(path)!a} is not UTF-8; rename the file")
    return False


def _local_source(path: Path, name: str) -> SourceFile:
    status = path.stat()
    return SourceFile(uri=str(path), name=name, size=status.st_size, version=file_version(status))


def _stored_source(uri: str, name: str, info: ObjectInfo) -> SourceFile:
    return SourceFile(uri=uri, name=name, size=info.size, version=info.version)


def _uploaded_source(upload: uris.UploadAddress, size: int) -> SourceFile:
    return SourceFile(uri=upload.uri, name=upload.name, size=size, version=f"sha256:{upload.sha256}")
