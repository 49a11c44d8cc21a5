"""The tar container, read once from its start to its end."""

import bz2
import gzip
import lzma
import tarfile
from collections.abc import Callable, Iterator
from typing import IO, Any

from calibrant_workers.shards.errors import DamageError, parsing
from calibrant_workers.shards.limits import MAX_UNPACKED_BYTES, check_size

_NO_TAR = "it is no tar archive, or is damaged at its start; unpack a single compressed file"
_UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x5d\0\0": lzma.open,
}


class _Unpacked:
    """What tarfile reads from."""

    def __init__(self, file: IO[bytes]) -> None:
        start = file.read(tarfile.BLOCKSIZE)
        file.seek(0)
        unpackers = [unpack for magic, unpack in _UNPACKERS.items() if start.startswith(magic)]
        self._file: IO[bytes] = unpackers[0](file) if unpackers and start[257:262] != b"ustar" else file
        self.seek, self.tell = self._file.seek, self._file.tell
        self.latest = b""  # Going back for it would unpack the whole archive again.

    def read(self, size: int) -> bytes:
        content = self._file.read(size)
        self.latest = content[: tarfile.BLOCKSIZE]
        return content


def tar_files(
    file: IO[bytes], size: int, is_wanted: Callable[[str, int], bool]
) -> Iterator[tuple[str, bytes]]:
    """Yield the path and the content of each file that is wanted, by its path and its size."""
    unpacked: Any = _Unpacked(file)
    try:
        with parsing():
            archive = tarfile.TarFile(fileobj=unpacked)
    except DamageError as error:
        raise DamageError(_NO_TAR) from error
    while True:
        with parsing():
            member = archive.next()
        if member is None:
            break
        archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
        check_size("unpacked, it", member.offset_data + member.size, max(MAX_UNPACKED_BYTES, size))
        if member.isfile() and is_wanted(member.name, member.size):
            with parsing():
                content = stream.read() if (stream := archive.extractfile(member)) else b""
            yield member.name, content
    # tarfile takes a damaged or missing header for the end, and reads no further, not even to a checksum.
    with parsing():
        padding = unpacked.latest + unpacked.read(1 << 20)
    if not padding or padding.strip(b"\0"):
        raise DamageError("the archive is cut short or damaged")
