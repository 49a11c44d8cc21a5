"""NumPy's .npy, alone or inside an archive. Pickled objects are never loaded."""

import functools
import io
import math
import shutil
import tempfile
import threading
from collections.abc import Iterator
from types import SimpleNamespace
from typing import IO, Any, Literal, NamedTuple

import numpy as np

from calibrant_workers.arrays import Array
from calibrant_workers.shards.column import UNNAMED, Column, Part
from calibrant_workers.shards.errors import DamageError, parsing

MAGIC = b"\x93NUMPY"
_PIECE_BYTES = 1 << 20
# NumPy reads a header with `ast`, which in Python 3.11.7 may raise SystemError if two threads are in it.
_one_parser = threading.Lock()


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]
    size: int  # Of the header itself.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_npy(file: IO[bytes], size: int) -> Iterator[Part]:
    header = read_header(file, size)
    if header.dtype.hasobject:
        yield {UNNAMED: pickled(header)}
    elif not header.fortran_order:
        yield {UNNAMED: in_file(file, header.size, header.shape, header.dtype)}
    elif isinstance(getattr(file, "raw", None), io.FileIO):
        yield {UNNAMED: _mapped(file, header, header.size)}
    else:
        yield {UNNAMED: copied_on_demand(file, header)}


def read_header(file: IO[bytes], file_size: int) -> Header:
    def read_little(size: int) -> bytes:
        if size > _PIECE_BYTES:  # NumPy would refuse it too, but only once it had read it.
            raise DamageError("an array's header is too long")
        _one_parser.release()  # The file may be remote.
        try:
            return file.read(size)
        finally:
            _one_parser.acquire()

    start = file.tell()
    with parsing():
        major, _ = np.lib.format.read_magic(file)
        read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        with _one_parser:
            shape, fortran_order, dtype = read(SimpleNamespace(read=read_little))
    check_shape(shape)
    header = Header(shape, fortran_order, dtype, file.tell() - start)
    if not dtype.hasobject and header.size + header.nbytes > file_size:
        raise DamageError(f"an array of shape {list(shape)} is cut short")
    return header


def check_shape(shape: tuple[int, ...]) -> None:
    """Refuse a shape that no batch could have: negative, or past NumPy's limits of rank and size."""
    try:
        np.empty((0, *shape))
    except (TypeError, ValueError):
        raise DamageError(f"no array can have the shape {list(shape)}") from None


def from_bytes(content: bytes) -> Column:
    header = read_header(io.BytesIO(content), len(content))
    if header.dtype.hasobject:
        return pickled(header)
    order: Literal["C", "F"] = "F" if header.fortran_order else "C"
    with parsing():
        values = np.frombuffer(content, header.dtype, math.prod(header.shape), header.size)
        values = values.reshape(header.shape, order=order)
    return Column.of(values)


def in_file(file: IO[bytes], offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Column:
    return Column(shape, dtype, lambda out, first: read_into(file, out, offset + first * dtype.itemsize))


def read_into(file: IO[bytes], out: Array, offset: int) -> None:
    """Fill a contiguous array. A buffered file passes a large read straight on."""
    assert isinstance(file, io.BufferedIOBase)
    file.seek(offset)
    if file.readinto(out.reshape(-1).view(np.uint8).data) < out.nbytes:
        raise DamageError("the file is cut short")


def copied_on_demand(stream: IO[bytes], header: Header) -> Column:
    """For an array in Fortran order that is in no file of this machine."""

    @functools.cache
    def copy() -> Column:
        with tempfile.TemporaryFile() as file:  # The mapping outlasts it.
            with parsing():
                stream.seek(header.size)
                shutil.copyfileobj(stream, file, _PIECE_BYTES)
            if file.tell() < header.nbytes:
                raise DamageError("the file is cut short")
            file.flush()
            return _mapped(file, header, 0)

    return Column(header.shape, header.dtype, lambda out, first: copy().fill(out, first))


def _mapped(file: IO[bytes], header: Header, offset: int) -> Column:
    """In Fortran order every sample is spread over the whole array, so that is mapped rather than read."""
    with parsing():
        values = np.memmap(file, header.dtype, "r", offset, header.shape, order="F")
    return Column.of(values)


def pickled(header: Header) -> Column:
    def refuse(out: Array, first: int) -> None:
        raise DamageError("it holds pickled objects")

    return Column(header.shape, header.dtype, refuse)
