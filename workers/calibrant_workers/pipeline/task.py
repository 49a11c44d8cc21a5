"""What a stage is given: its job, its order, and storage fenced to its own attempt."""

import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from calibrant.record import Record, StoredFile
from calibrant.sources.boundary import Boundary
from calibrant.sources.fence import Fence
from calibrant.sources.reader import Sources
from calibrant.spec import JobSpec
from calibrant.store.base import Store
from calibrant.system.hashing import file_sha256
from calibrant.system.settings import Settings
from calibrant_workers.collection.collected import Collected
from calibrant_workers.pipeline.file_cache import FileCache
from calibrant_workers.stats.histogram import Statistics
from calibrant_workers.stats.record import load_statistics

Document = TypeVar("Document", bound=BaseModel)


class StoredModel(Record):
    """An ONNX file and, for a large model, its weights in `<name>.data` beside it."""

    name: str
    files: dict[str, StoredFile]


class Order(Record):
    """One task's share of the work. A stage adds its own fields to these, which are for the ledger."""

    label: str = ""
    weight: int = 1  # Units of progress, such as shards.
    queue: str = ""  # If narrower than the stage's.
    needs: str = ""  # The worker that serves that queue, in words.


@dataclass(frozen=True)
class Task:
    job: str
    id: str
    attempt: int
    spec: JobSpec
    settings: Settings
    store: Store
    scratch: Path  # Removed when the attempt ends.
    cache: FileCache
    progress: Callable[[float], None]  # The share of this task that is done; also its sign of life.
    log: Callable[[str], None]  # A line in the job's events, for users.
    on_step: Callable[[str | None, dict[str, float]], None]  # The step that begins, and the seconds so far.
    calibrators: Callable[[], list[str]] = list  # The device of each live worker that calibrates.
    submitted_by: str | None = None
    boundary: Boundary | None = None
    ticket: str = ""

    @property
    def sources(self) -> Sources:
        """The only way for a stage to read an address, since it keeps to the job's boundary."""
        fence = Fence(self.boundary, self.store, self.settings, self.job) if self.boundary else None
        return Sources(self.store, self.settings, fence)

    @property
    def cache_scope(self) -> str:
        """A part of the key of anything that is kept for other jobs. Empty for a job with no boundary."""
        return self.boundary.cache_scope if self.boundary else ""

    def key(self, name: str) -> str:
        """Each attempt has its own keys, so that one that lost its lease overwrites nothing.

        Its number is not enough, since a Redis that lost the claim gives that out again.
        """
        return f"work/{self.job}/{self.id}/{self.attempt}-{self.ticket[:12]}/{name}"

    def save(self, name: str, content: bytes | Path | BaseModel) -> StoredFile:
        if isinstance(content, BaseModel):
            content = content.model_dump_json().encode()
        if isinstance(content, Path):
            stored = self._upload(name, content)
            self.cache.keep("content", stored, content)
            return stored
        self.store.write(key := self.key(name), content)
        return StoredFile(key=key, sha256=hashlib.sha256(content).hexdigest(), size=len(content))

    def save_model(self, path: Path) -> StoredModel:
        parts = [part for part in (path, path.with_name(f"{path.name}.data")) if part.exists()]
        files = {part.name: self._upload(part.name, part) for part in parts}
        if len(files) == 1:  # ONNX refuses external weights that have two names.
            self.cache.keep(path.name, files[path.name], path)
        return StoredModel(name=path.name, files=files)

    def _upload(self, name: str, path: Path) -> StoredFile:
        with ThreadPoolExecutor(1) as pool:
            digest = pool.submit(file_sha256, path)
            self.store.write(key := self.key(name), path)
            return StoredFile(key=key, sha256=digest.result(), size=path.stat().st_size)

    def load(self, stored: StoredFile, kind: type[Document]) -> Document:
        return kind.model_validate_json(self.store.read(stored.key))

    def statistics(self, collected: Collected | None) -> Statistics:
        return load_statistics(self.store.read(collected.statistics.key)) if collected else {}

    def fetch(self, stored: StoredFile) -> Path:
        """Return a read-only local copy, whose path is the same for the same content."""
        return self.cache.folder({"content": stored}, self.store) / "content"

    def fetch_model(self, model: StoredModel) -> Path:
        return self.cache.folder(model.files, self.store) / model.name
