"""The tar container, read once from its start to its end."""

import bz2
import gzip
import lzma
import tarfile
from collections.abc import Callable, Iterator
from typing import IO, Any

from calibrant_workers.shards.errors import DamageError, parsing
from calibrant_workers.shards.limits import MAX_UNPACKED_BYTES, check_size

_MAX_HEADER_BYTES = 16 << 10  # Parsing one can take time and memory by the square of its size.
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
        self.allowance = _MAX_HEADER_BYTES  # tarfile believes any size that a header gives.

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self.allowance:
            raise DamageError(f"a file's header in it is damaged, or over {_MAX_HEADER_BYTES >> 10} KiB")
        self.allowance -= size
        content = self._file.read(size)
        self.latest = content[: tarfile.BLOCKSIZE]
        return content


def tar_files(
    file: IO[bytes], size: int, is_wanted: Callable[[str, int], bool]
) -> Iterator[tuple[str, bytes]]:
    """Yield the path and the content of each file that is wanted, by its path and its size."""
    unpacked: Any = _Unpacked(file)
    with parsing(_NO_TAR):
        archive = tarfile.TarFile(fileobj=unpacked)
    while True:
        unpacked.allowance = _MAX_HEADER_BYTES
        with parsing():
            member = archive.next()
        if member is None:
            break
        archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
        archive.pax_headers = {}
        if member.size < 0 or archive.offset < member.offset_data:
            raise DamageError(f'the header of "{member.name}" is damaged')
        check_size("unpacked, it", archive.offset, max(MAX_UNPACKED_BYTES, size))
        if member.isfile() and is_wanted(member.name, member.size):
            unpacked.allowance = member.size
            with parsing():
                content = stream.read() if (stream := archive.extractfile(member)) else b""
            yield member.name, content
    # tarfile takes a damaged or missing header for the end, and reads no further, not even to a checksum.
    unpacked.allowance = 1 << 20
    with parsing():
        padding = unpacked.latest + unpacked.read(unpacked.allowance)
    if not padding or padding.strip(b"\0"):
        raise DamageError("the archive is cut short or damaged")
