"""NumPy's .npz. An uncompressed array is read straight into its batch, and its checksum kept on the way."""

import struct
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO

import numpy as np
from zlib_ng import zlib_ng

from calibrant_workers.arrays import Array
from calibrant_workers.shards.column import Column, Part
from calibrant_workers.shards.errors import DamageError, parsing
from calibrant_workers.shards.formats import npy
from calibrant_workers.shards.formats.zipped import open_member, open_zip
from calibrant_workers.shards.limits import MAX_UNPACKED_BYTES, check_size

_LOCAL_HEADER = struct.Struct("<26xHH")
_PIECE_BYTES = 1 << 20


def read_npz(source: IO[bytes]) -> Iterator[Part]:
    with open_zip(source) as archive, ExitStack() as stack:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        if not members:
            raise DamageError("it holds no arrays")
        packed = sum(member.file_size for member in members if member.compress_type != zipfile.ZIP_STORED)
        check_size("unpacked, it", packed, MAX_UNPACKED_BYTES)
        yield {m.filename.removesuffix(".npy"): _column(source, archive, m, stack) for m in members}


def _column(source: IO[bytes], archive: zipfile.ZipFile, member: zipfile.ZipInfo, stack: ExitStack) -> Column:
    stream = stack.enter_context(open_member(archive, member))
    header = npy.read_header(stream, member.file_size)
    if header.dtype.hasobject:
        return npy.pickled(header)
    if header.size + header.nbytes != member.file_size:  # Reading would stop short of the checksum.
        raise DamageError(f'"{member.filename}" is longer than its header says')
    if header.fortran_order:
        return npy.copied_on_demand(stream, header)
    if member.compress_type == zipfile.ZIP_STORED:
        return Column(header.shape, header.dtype, _StoredArray(source, member, header).fill)

    def inflate(out: Array, first: int) -> None:
        offset = header.size + first * header.dtype.itemsize
        with parsing():
            stream.seek(offset)
        target = out.reshape(-1).view(np.uint8).data
        for start in range(0, len(target), _PIECE_BYTES):
            piece = target[start : start + _PIECE_BYTES]
            with parsing():
                content = stream.read(len(piece))
            if len(content) < len(piece):
                raise DamageError(f'"{member.filename}" is cut short')
            piece[:] = content

    return Column(header.shape, header.dtype, inflate)


class _StoredArray:
    def __init__(self, source: IO[bytes], member: zipfile.ZipInfo, header: npy.Header) -> None:
        self._source, self._member, self._header = source, member, header
        lengths = _LOCAL_HEADER.unpack(self._bytes(member.header_offset, _LOCAL_HEADER.size))
        self._start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
        self._checked = header.size
        self._checksum = zlib_ng.crc32(self._bytes(self._start, header.size))

    def fill(self, out: Array, first: int) -> None:
        offset = self._header.size + first * self._header.dtype.itemsize
        content = out.reshape(-1).view(np.uint8)
        # Piece by piece, so that the checksum finds each still in the processor's cache.
        for start in range(0, len(content), _PIECE_BYTES):
            piece = content[start : start + _PIECE_BYTES]
            npy.read_into(self._source, piece, self._start + offset + start)
            if offset + start == self._checked:
                self._checksum = zlib_ng.crc32(piece.data, self._checksum)
                self._checked += len(piece)
        if self._checked == self._member.file_size and self._checksum != self._member.CRC:
            raise DamageError(f'the checksum of "{self._member.filename}" is wrong')

    def _bytes(self, offset: int, size: int) -> bytes:
        content = np.empty(size, np.uint8)
        npy.read_into(self._source, content, offset)
        return content.tobytes()
