"""A worker's local copies of stored files, by content.

Workers may share one cache. An entry is a folder that appears in one rename; whoever uses it holds a
shared lock on it, and it is evicted only under an exclusive one.
"""

import errno
import hashlib
import os
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar, cast

from calibrant.errors import TransientError
from calibrant.record import StoredFile
from calibrant.store.base import Store
from calibrant.system.hashing import file_sha256
from calibrant.system.held_folder import discard, held_folder, lock_folder
from calibrant.system.settings import GIB, MIB

Loaded = TypeVar("Loaded")

_MOST_HELD = 256  # Each takes a descriptor. Past this, an entry is safe only as a recently used one.


class FileCache:
    def __init__(self, root: Path, limit: int = 10 * GIB) -> None:
        self._root = root
        self._limit = limit
        self._held: dict[Path, int] = {}
        self._loaded: dict[object, object] = {}
        self._lock = threading.Lock()
        self._added = limit  # Bytes since the last eviction.
        weakref.finalize(self, _close_all, self._held)

    def folder(self, files: dict[str, StoredFile], store: Store) -> Path:
        """Return a folder that holds `files` under the given names, and stays until `release`."""
        folder, size = self._entry(files)
        while not self._hold(folder):
            if folder.exists():
                time.sleep(0.01)  # It is being evicted.
                continue
            self._make_room(size)
            self._fill(folder, files, store)
        os.utime(folder)
        return folder

    def keep(self, name: str, stored: StoredFile, path: Path) -> None:
        """Spare the download of a file that was just made here. It must never be written over in place."""
        folder, size = self._entry({name: stored})
        with suppress(OSError), held_folder(self._root / "staging") as staging:  # It is only a cache.
            self._make_room(size)
            partial = Path(tempfile.mkdtemp(dir=staging))
            os.link(path, partial / name)
            partial.rename(folder)

    def loaded(self, path: Path, load: Callable[[Path], Loaded]) -> Loaded:
        """Keep what was made of the last file that was asked for."""
        if (path, load) not in self._loaded:
            self._loaded = {(path, load): load(path)}
        return cast(Loaded, self._loaded[path, load])

    def release(self) -> None:
        with self._lock:
            _close_all(self._held)

    def evict(self, down_to: int) -> None:
        """Remove the least recently used entries that nobody holds."""
        entries = []
        if not down_to:
            self._loaded = {}  # It may keep a file open, and so on the disk.
        for folder in self._root.glob("[0-9a-f]" * 40 + "-*"):
            with suppress(FileNotFoundError):
                entries.append((folder.stat().st_mtime, int(folder.name.rpartition("-")[2]), folder))
        total = sum(size for _, size, _ in entries)
        for _, size, folder in sorted(entries):
            if total > down_to and (descriptor := lock_folder(folder)) is not None:
                try:
                    discard(folder, self._root / "staging")
                finally:
                    os.close(descriptor)
                total -= size

    def _entry(self, files: dict[str, StoredFile]) -> tuple[Path, int]:
        identity = repr(sorted((name, stored.sha256) for name, stored in files.items()))
        size = max(MIB, sum(each.size for each in files.values()))  # The floor bounds the entries' number.
        return self._root / f"{hashlib.sha256(identity.encode()).hexdigest()[:40]}-{size}", size

    def _hold(self, folder: Path) -> bool:
        with self._lock:
            if folder in self._held:
                return True
            descriptor = lock_folder(folder, shared=True)
            if descriptor is None:
                return False
            self._held[folder] = descriptor
            if len(self._held) > _MOST_HELD:
                os.close(self._held.pop(next(iter(self._held))))
            return True

    def _make_room(self, size: int) -> None:
        self._added += size
        if self._added > self._limit // 20:
            self._added = 0
            self.evict(down_to=self._limit - size)

    def _fill(self, folder: Path, files: dict[str, StoredFile], store: Store) -> None:
        with held_folder(self._root / "staging") as staging:
            partial = Path(tempfile.mkdtemp(dir=staging))
            for name, stored in files.items():
                with store.local_copy(stored.key, staging) as source:
                    # Never a hard link: ONNX refuses external weights that have two names.
                    shutil.copyfile(source, partial / name)
                _verify(partial / name, stored)
            try:
                partial.rename(folder)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # Another worker was quicker.
                    raise


def _close_all(held: dict[Path, int]) -> None:
    while held:
        os.close(held.popitem()[1])


def _verify(path: Path, stored: StoredFile) -> None:
    if file_sha256(path) != stored.sha256:
        raise TransientError("corrupt_object", f"{stored.key} in the store does not match its SHA-256")
