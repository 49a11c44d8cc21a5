"""The zip container, which .npz files and archives of samples share."""

import zipfile
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import IO, Any, cast

from calibrant.sources.ranged_file import read_soon
from calibrant_workers.shards.errors import parsing
from calibrant_workers.shards.limits import MAX_HELD_BYTES, MAX_UNPACKED_BYTES, check_size

_RARE_PIECE_BYTES = 64
_MEMBERS_AHEAD = 16
_HEADER_BYTES = 1 << 14  # More than a member's own header is likely to take.


def open_zip(file: IO[bytes]) -> zipfile.ZipFile:
    with parsing():
        return zipfile.ZipFile(file)


def open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    with parsing():
        stream: Any = archive.open(member)
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        # Of the rarer methods, zipfile unpacks all that it has read, and 4 KiB of bzip2 can hold gigabytes.
        stream.MIN_READ_SIZE, read_packed = _RARE_PIECE_BYTES, stream._read2
        stream._read2 = lambda _: read_packed(_RARE_PIECE_BYTES)
    return cast(IO[bytes], stream)


def read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    check_size(f'"{member.filename}"', member.file_size, MAX_HELD_BYTES)
    with open_member(archive, member) as stream, parsing():
        return stream.read(member.file_size)


def zip_files(file: IO[bytes], is_wanted: Callable[[str, int], bool]) -> Iterator[tuple[str, bytes]]:
    """Yield the path and the content of each file that is wanted, in the order of the paths."""
    with open_zip(file) as archive:
        members = sorted(archive.infolist(), key=lambda member: member.filename)
        check_size("unpacked, it", sum(member.file_size for member in members), MAX_UNPACKED_BYTES)
        members = [member for member in members if is_wanted(member.filename, member.file_size)]
        for number, member in enumerate(members):
            # Most tools store files in the order of the disk, which no reading ahead can guess.
            for before, coming in pairwise(members[number + _MEMBERS_AHEAD : number + _MEMBERS_AHEAD + 2]):
                if not before.header_offset < coming.header_offset <= _end_of(before):
                    read_soon(file, coming.header_offset, _end_of(coming))
            yield member.filename, read_member(archive, member)


def _end_of(member: zipfile.ZipInfo) -> int:
    return member.header_offset + _HEADER_BYTES + member.compress_size
