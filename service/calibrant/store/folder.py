"""A store in a folder, for one machine or a shared volume."""

import errno
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from calibrant.errors import TransientError
from calibrant.store.base import CHUNK_BYTES, ObjectInfo, Store, not_found
from calibrant.store.local_files import Versioning, file_version, lend
from calibrant.system.paths import check_inside

# Files are written here and then renamed, so that no reader and no listing sees half of one.
STAGING = ".staging"
_MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


class FolderStore(Store):
    def __init__(self, root: Path) -> None:
        self.root = root.absolute()

    def stat(self, key: str) -> ObjectInfo | None:
        try:
            status = self._path(key).stat()
        except _MISSING:
            return None
        return _describe(key, status) if stat.S_ISREG(status.st_mode) else None

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        folder, slash, start = prefix.rpartition("/")
        return self._walk(self._path(folder) if slash else self.root, folder + slash, start)

    def read(self, key: str) -> bytes:
        try:
            return self._path(key).read_bytes()
        except _MISSING:
            raise not_found(f"store://{key}") from None

    def stream(self, key: str) -> Iterator[bytes]:
        try:
            with self._path(key).open("rb") as file:
                yield from iter(lambda: file.read(CHUNK_BYTES), b"")
        except _MISSING:
            raise not_found(f"store://{key}") from None

    def local_copy(self, key: str, scratch: Path, version: str | None = None) -> AbstractContextManager[Path]:
        return lend(self._path(key), version, f"store://{key}", _versioning(key))

    def write(self, key: str, content: bytes | Path) -> None:
        with self._staged() as staged:
            if isinstance(content, Path):
                shutil.copyfile(content, staged)
            else:
                staged.write_bytes(content)
            self._place(staged, key)

    def create(self, key: str, content: bytes) -> bool:
        with self._staged() as staged:
            staged.write_bytes(content)
            try:
                self._place(staged, key, overwrite=False)
            except FileExistsError:
                return self.read(key) == content
        return True

    def copy(self, source: str, destination: str) -> None:
        if self.stat(source) is None:
            raise not_found(f"store://{source}")
        with self._staged() as staged:
            try:
                # Nothing here is ever changed in place, so two keys can share their bytes.
                staged.hardlink_to(self._path(source))
            except OSError:
                shutil.copyfile(self._path(source), staged)
            self._place(staged, destination)

    def delete(self, key: str) -> None:
        path = self._path(key)
        with suppress(*_MISSING):
            path.unlink()
        with suppress(OSError):
            for folder in path.parents[: key.count("/")]:
                folder.rmdir()

    def check(self) -> None:
        with self._staged() as staged:
            staged.touch()

    def _path(self, key: str) -> Path:
        return self.root / check_inside(key)

    def _walk(self, folder: Path, above: str, start: str = "") -> Iterator[ObjectInfo]:
        try:
            entries = {e.name + "/" * e.is_dir(): e for e in os.scandir(folder) if e.name.startswith(start)}
        except _MISSING:
            return
        for name, entry in sorted(entries.items()):
            if not name.endswith("/"):
                with suppress(FileNotFoundError):
                    yield _describe(above + name, entry.stat())
            elif above or entry.name != STAGING:
                yield from self._walk(Path(entry.path), above + name)

    @contextmanager
    def _staged(self) -> Iterator[Path]:
        staged = self.root / STAGING / uuid.uuid4().hex
        try:
            staged.parent.mkdir(parents=True, exist_ok=True)
            yield staged
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise TransientError(
                    "disk_full", f"the store at {self.root} is full; free some space"
                ) from None
            raise TransientError(
                "store_unavailable", f"cannot write to the store at {self.root}: {error}"
            ) from None
        finally:
            with suppress(OSError):
                staged.unlink()

    def _place(self, staged: Path, key: str, *, overwrite: bool = True) -> None:
        path = self._path(key)
        is_lasting = not key.startswith("work/")  # A job can make those again.
        if is_lasting:
            _sync(staged)
        while True:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                (os.replace if overwrite else os.link)(staged, path)
                break
            except FileNotFoundError:
                # Unless the file itself is gone, a delete beside us has just pruned the empty folder.
                if not staged.exists():
                    raise
        for folder in path.parents[: key.count("/") + 1] if is_lasting else ():
            with suppress(OSError):  # Not every file system can sync a folder.
                _sync(folder)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _versioning(key: str) -> Versioning:
    # Calibrant's own files are only ever replaced whole, and `copy` disturbs their change times.
    if key.startswith(("jobs/", "work/", "uploads/")):
        return lambda status: f"{status.st_ino:x}-{status.st_size:x}-{status.st_mtime_ns:x}"
    return file_version


def _describe(key: str, status: os.stat_result) -> ObjectInfo:
    return ObjectInfo(
        key=key, size=status.st_size, version=_versioning(key)(status), modified=status.st_mtime
    )
