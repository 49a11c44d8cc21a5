"""What Calibrant needs from object storage."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from calibrant.errors import CalibrantError
from calibrant.record import Record

CHUNK_BYTES = 1 << 20

ReadRange = Callable[[int, int], bytes]  # From one offset up to another, or to the object's end.


class ObjectInfo(Record):
    key: str
    size: int
    version: str  # Changes whenever the content does: an ETag, or a file's identity and times.
    modified: float


class Store(ABC):
    """Writes are atomic. Reading a missing key raises a CalibrantError with the code `not_found`."""

    @abstractmethod
    def stat(self, key: str) -> ObjectInfo | None: ...

    @abstractmethod
    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        """Yield the objects whose keys start with `prefix`, in key order."""

    def scan(self, prefix: str) -> Iterator[ObjectInfo]:
        """Like `list`, in any order, for a caller that may stop early."""
        return self.list(prefix)

    @abstractmethod
    def read(self, key: str) -> bytes: ...

    @abstractmethod
    def stream(self, key: str) -> Iterator[bytes]:
        """Yield the object piece by piece, so that its size does not matter."""

    @abstractmethod
    def local_copy(self, key: str, scratch: Path, version: str | None = None) -> AbstractContextManager[Path]:
        """Lend the object as a read-only file; raise `source_changed` if it is not at `version`."""

    def range_reader(self, key: str, version: str | None = None) -> ReadRange | None:
        """Return a reader of the object's parts, for any thread, or None if `local_copy` copies nothing."""
        return None

    @abstractmethod
    def write(self, key: str, content: bytes | Path) -> None: ...

    @abstractmethod
    def create(self, key: str, content: bytes) -> bool:
        """Write only if the key is absent, and return whether it now holds `content`."""

    @abstractmethod
    def copy(self, source: str, destination: str) -> None: ...

    @abstractmethod
    def delete(self, key: str) -> None: ...

    @abstractmethod
    def check(self) -> None:
        """Raise a CalibrantError unless the store answers."""

    def download_link(self, key: str, filename: str) -> str | None:
        """Return a short-lived URL that needs no credentials, if this kind of store has them."""
        return None


def not_found(location: object) -> CalibrantError:
    return CalibrantError("not_found", f"{location} does not exist")


def source_changed(location: object) -> CalibrantError:
    return CalibrantError(
        "source_changed",
        f"{location} was changed or removed while the job was using it; submit the job again",
    )
