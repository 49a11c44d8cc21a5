"""Sending a spec's local files to the store, where they are kept by content."""

import hashlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

from pydantic import Field

from calibrant.errors import CalibrantError, SpecError
from calibrant.record import Record, Sha256
from calibrant.sources.datasets import NamedFiles, check_list_size, is_dataset, local_addresses, names_files
from calibrant.sources.external_data import external_data_locations
from calibrant.sources.model_folder import DESCRIPTIONS, PROCESSOR, choose_graphs
from calibrant.spec import JobSpec, uris
from calibrant.spec.data import AUDIO_SUFFIXES, RAW_ADVICE, SHARD_SUFFIXES, TEXT_SUFFIXES
from calibrant.spec.files import resolve_local_paths
from calibrant.store.base import Store
from calibrant.store.local_files import file_version, find_files, lend
from calibrant.system.hashing import file_sha256
from calibrant.system.paths import side_file_path

LISTING_FORMAT = 1
RECEIPT = ".by-"
_THREADS = 4
_DAY = 86_400


class ListedFile(Record):
    sha256: Sha256
    size: int = Field(ge=0)


class FolderListing(Record):
    """An uploaded folder. It keeps a spec short however many files there are."""

    format: int = LISTING_FORMAT
    files: dict[str, ListedFile]


def receipt_key(sha256: str, token: str) -> str:
    """An empty file that says a token of this name sent the content. To know a hash is not to have it."""
    return f"{uris.UPLOADS}{sha256}{RECEIPT}{hashlib.sha256(token.encode()).hexdigest()[:32]}"


class Uploader(Protocol):
    def missing(self, hashes: list[str]) -> list[str]: ...

    def put(self, content: Path | bytes, file: ListedFile, reached: Callable[[int], None]) -> None:
        """Store one file, perhaps telling `reached` how far it has got, which raises to stop it."""


class StoreUploader:
    def __init__(self, store: Store, keep_days: float = 30) -> None:
        self._store = store
        self._keep_days = keep_days

    def missing(self, hashes: list[str], sender: str | None = None) -> list[str]:
        """With `sender`, also those that only others have sent."""
        # One that is halfway to being collected is sent again, so that it outlasts the job it is for.
        oldest = time.time() - self._keep_days * _DAY / 2

        def is_held(sha256: str) -> bool:
            keys = [*([receipt_key(sha256, sender)] if sender else []), uris.UPLOADS + sha256]
            return all(info and info.modified >= oldest for info in map(self._store.stat, keys))

        with ThreadPoolExecutor(2 * _THREADS) as pool:
            return [sha for sha, held in zip(hashes, pool.map(is_held, hashes), strict=True) if not held]

    def put(self, content: Path | bytes, file: ListedFile, reached: Callable[[int], None]) -> None:
        key = uris.UPLOADS + file.sha256
        if isinstance(content, bytes):
            return self._store.write(key, content)
        # Staged first: a file that changed on the way must never sit under another content's hash.
        version = file_version(content.stat())
        staged = f"{key}.{time.time_ns()}"
        try:
            with lend(content, version, content):
                if _describe(content) != file:
                    raise CalibrantError(
                        "source_changed", f"{content} was changed while it was being uploaded"
                    )
                self._store.write(staged, content)
            return self._store.copy(staged, key)
        finally:
            self._store.delete(staged)


class _Progress:
    def __init__(self, total: int, report: Callable[[int, int], None] | None) -> None:
        self.abandoned = False
        self._total, self._sent, self._report = total, 0, report
        self._positions: dict[ListedFile, int] = {}
        self._lock = threading.Lock()

    def note(self, file: ListedFile, position: int) -> None:
        if self.abandoned:
            raise CancelledError
        with self._lock:
            self._sent += position - self._positions.get(file, 0)
            self._positions[file] = position
            if self._report:
                self._report(self._sent, self._total)


class UploadSet:
    """The local files of one or more specs. Each is hashed once, and sent only if the store lacks it."""

    def __init__(self) -> None:
        self._described: dict[Path, ListedFile] = {}
        self._contents: dict[ListedFile, Path | bytes] = {}

    def add(self, spec: JobSpec) -> JobSpec:
        """Return the spec as it will read once `send` has been called."""
        spec = resolve_local_paths(spec)
        if uris.is_local(spec.model) and not _is_folder(spec.model):
            files = _side_files(Path(spec.model), spec.model_files)
            spec = spec.model_copy(update={"name": spec.model_name, "model_files": files})
        elif uris.is_local(spec.model):
            spec = spec.model_copy(update={"name": spec.model_name})
        return spec.with_sources(lambda uri: self._address(uri, spec) if uris.is_local(uri) else uri)

    def send(self, uploader: Uploader, on_progress: Callable[[int, int], None] | None = None) -> None:
        """Send what is missing, reporting the bytes sent and the bytes to send."""
        missing = set(uploader.missing([file.sha256 for file in self._contents]))
        files = [file for file in self._contents if file.sha256 in missing]
        progress = _Progress(sum(file.size for file in files), on_progress)

        def put(file: ListedFile) -> None:
            uploader.put(self._contents[file], file, lambda position: progress.note(file, position))
            progress.note(file, file.size)

        with ThreadPoolExecutor(_THREADS) as pool:
            try:
                list(pool.map(put, files))
            finally:
                progress.abandoned = True  # Or Ctrl-C would wait for the files that are on their way.

    def _address(self, location: str, spec: JobSpec) -> str:
        has_folder = _is_folder(spec.model)  # Its own files may say how raw data is read.
        if has_folder and location == spec.model:
            return self._add_folder(Path(location).name, _model_files(Path(location), spec.model_files))
        has_texts = has_folder and not Path(spec.model, PROCESSOR).is_file()
        if names_files(location, spec) and not (has_texts and location.lower().endswith(".txt")):
            named = NamedFiles(local_addresses, _list_bytes).of(location, spec)
            if missing := next((each for each in named.values() if not Path(each).is_file()), None):
                raise SpecError("not_found", f"{location} names {missing}, and there is no such file")
            return self._add_folder(Path(location).name, {name: Path(each) for name, each in named.items()})
        holds_boxes = any(
            each.labels == location and each.type == "detection" for each in spec.quality.metrics
        )
        suffixes = SHARD_SUFFIXES | spec.raw_suffixes | ({".txt"} if holds_boxes else set())
        suffixes |= (AUDIO_SUFFIXES if has_folder else set()) | (TEXT_SUFFIXES if has_texts else set())
        base, paths = find_files(location)
        if paths == [Path(location)]:
            return uris.UploadAddress(self._add_file(paths[0]).sha256, _printable(paths[0].name)).uri
        if any(is_dataset(path.name) and path.parent == Path(location) for path in paths):
            suffixes |= {".yaml", ".yml", ".txt"}  # Planning decides whether it is read as a dataset.
        shards = [path for path in paths if path.suffix.lower() in suffixes]
        if not shards:
            kinds = ", ".join(sorted(suffixes))
            message = f"there are no shards at {location}; a shard is one of {kinds}, and {RAW_ADVICE}"
            raise CalibrantError("no_data", message)
        folder = base / shards[0].relative_to(base).parts[0] if base != shards[0].parent else base
        return self._add_folder(folder.name, {path.relative_to(folder).as_posix(): path for path in shards})

    def _add_folder(self, name: str, paths: dict[str, Path]) -> str:
        files = {_printable(inner): self._add_file(path) for inner, path in paths.items()}
        listing = FolderListing(files=files).model_dump_json().encode()
        described = ListedFile(sha256=hashlib.sha256(listing).hexdigest(), size=len(listing))
        self._contents[described] = listing
        return uris.UploadAddress(described.sha256, f"{_printable(name) or 'data'}/").uri

    def _add_file(self, path: Path) -> ListedFile:
        if path not in self._described:
            self._described[path] = _describe(path)
            self._contents[self._described[path]] = path
        return self._described[path]


def upload_sources(spec: JobSpec, uploader: Uploader) -> JobSpec:
    uploads = UploadSet()
    spec = uploads.add(spec)
    uploads.send(uploader)
    return spec


def _is_folder(model: str) -> bool:
    """As far as the address shows. On the Hub, a repository is one."""
    is_on_hub = model.startswith(uris.HUB) and not model.lower().endswith(".onnx")
    return model.endswith("/") or is_on_hub


def _model_files(folder: Path, given: dict[str, str]) -> dict[str, Path]:
    """Only what a job reads, since a checkpoint or other copies of a graph may lie there too."""
    paths = {path.relative_to(folder).as_posix(): path for path in find_files(str(folder))[1]}
    graphs = choose_graphs(paths, str(folder), lambda name: paths[name].read_bytes()).values()
    weights = {
        (Path(graph).parent / location).as_posix(): Path(path)
        for graph in graphs
        for location, path in _side_files(paths[graph], given).items()
        if location not in given
    }
    return {name: paths[name] for name in (*graphs, *DESCRIPTIONS) if name in paths} | weights


def _side_files(model: Path, given: dict[str, str]) -> dict[str, str]:
    files = dict(given)
    for location in map(side_file_path, external_data_locations(model)):
        path = model.parent / location
        if location not in files and not path.is_file():
            raise SpecError("not_found", f"{model.name} keeps weights in {location}, but there is no {path}")
        files.setdefault(location, str(path))
    return files


def _list_bytes(location: str) -> bytes:
    check_list_size(location, Path(location).stat().st_size)
    return Path(location).read_bytes()


def _describe(path: Path) -> ListedFile:
    return ListedFile(sha256=file_sha256(path), size=path.stat().st_size)


def _printable(name: str) -> str:
    return "".join(char if char.isprintable() and char != "\\" else f"%{ord(char):02X}" for char in name)
