"""A worker's local copies of stored files, by content."""

import hashlib
import shutil
import tempfile
from pathlib import Path

from calibrant.errors import TransientError
from calibrant.record import StoredFile
from calibrant.store.base import Store


class FileCache:
    def __init__(self, root: Path) -> None:
        self._root = root

    def folder(self, files: dict[str, StoredFile], store: Store) -> Path:
        """Return a folder that holds `files` under the given names."""
        identity = repr(sorted((name, stored.sha256) for name, stored in files.items()))
        folder = self._root / hashlib.sha256(identity.encode()).hexdigest()
        if not folder.exists():
            self._root.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._root) as staging:
                partial = Path(staging, "files")
                partial.mkdir()
                for name, stored in files.items():
                    with store.local_copy(stored.key, Path(staging)) as source:
                        shutil.copyfile(source, partial / name)
                    _verify(partial / name, stored)
                partial.rename(folder)
        return folder


def _verify(path: Path, stored: StoredFile) -> None:
    with path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != stored.sha256:
            raise TransientError("corrupt_object", f"{stored.key} in the store does not match its SHA-256")
