"""WebDataset's layout, in a tar or a zip: neighbouring files with the same stem make up one sample.

0001.jpg  0001.cls          a picture and its class
0001.npz                    arrays by name
0001.input_ids.npy          the array "input_ids"
"""

import io
import itertools
import posixpath
import tarfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from calibrant.paths import is_hidden
from calibrant.spec.data import PICTURE_SUFFIXES
from calibrant_workers.shards.column import UNNAMED, Column, DamagedSample, Part
from calibrant_workers.shards.errors import DAMAGE, MisfitError
from calibrant_workers.shards.formats import npy
from calibrant_workers.shards.limits import MAX_HELD_BYTES, MAX_UNPACKED_BYTES, check_size

DecodePicture = Callable[[bytes], Column]

_ARRAY_SUFFIXES = frozenset({".npy", ".npz"})
_SUFFIXES = PICTURE_SUFFIXES | _ARRAY_SUFFIXES | {".cls"}


class _Entry(NamedTuple):
    path: str
    content: bytes


def read_tar(path: Path, decode: DecodePicture, inputs: Iterable[str]) -> Iterator[Part | DamagedSample]:
    with tarfile.open(path) as archive:
        yield from _samples(_tar_entries(archive, path.stat().st_size), decode, set(inputs))


def read_zip(path: Path, decode: DecodePicture, inputs: Iterable[str]) -> Iterator[Part | DamagedSample]:
    with zipfile.ZipFile(path) as archive:
        members = sorted(archive.infolist(), key=lambda member: member.filename)
        check_size("unpacked, it", sum(member.file_size for member in members), MAX_UNPACKED_BYTES)
        entries = (
            _Entry(m.filename, archive.read(m)) for m in members if _is_wanted(m.filename, m.file_size)
        )
        yield from _samples(entries, decode, set(inputs))


def _tar_entries(archive: tarfile.TarFile, packed_size: int) -> Iterator[_Entry]:
    while (member := archive.next()) is not None:
        archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
        check_size("unpacked, it", member.offset_data + member.size, max(MAX_UNPACKED_BYTES, packed_size))
        if member.isfile() and _is_wanted(member.name, member.size) and (file := archive.extractfile(member)):
            yield _Entry(member.name, file.read())
    # tarfile takes a damaged or missing header for the end, and reads no further, not even to a checksum.
    assert archive.fileobj is not None
    archive.fileobj.seek(archive.offset)
    padding = archive.fileobj.read(1 << 20)
    if not padding or any(padding):
        raise EOFError("the archive is cut short or damaged")


def _is_wanted(path: str, size: int) -> bool:
    if is_hidden(posixpath.normpath(path)) or posixpath.splitext(path)[1].lower() not in _SUFFIXES:
        return False
    check_size(f'"{path}"', size, MAX_HELD_BYTES)
    return True


def _samples(
    entries: Iterator[_Entry], decode: DecodePicture, inputs: set[str]
) -> Iterator[Part | DamagedSample]:
    found = False
    for stem, group in itertools.groupby(entries, lambda entry: _split(entry.path)[0]):
        for files in _separate(list(group), inputs):
            found = True
            try:
                part = _decode(files, decode)
            except DAMAGE as error:
                yield DamagedSample(f'"{stem}" cannot be read: {error}')
            else:
                yield part
    if not found:
        raise MisfitError("the archive holds no .npy or .npz arrays and no pictures")


def _separate(files: list[_Entry], inputs: set[str]) -> Iterator[list[_Entry]]:
    """Files such as cat.1.jpg and cat.2.jpg share a stem, but they are two samples."""
    names = [_split(file.path) for file in files]
    are_numbered = all(key and key not in inputs and suffix in PICTURE_SUFFIXES for _, key, suffix in names)
    if are_numbered:
        yield from ([file] for file in files)
    elif any(suffix != ".cls" for _, _, suffix in names):
        yield files


def _decode(files: list[_Entry], decode: DecodePicture) -> Part:
    part: Part = {}
    has_arrays = any(_split(file.path)[2] in _ARRAY_SUFFIXES for file in files)
    for path, content in files:
        _, key, suffix = _split(path)
        if suffix == ".cls":
            if content.strip().removeprefix(b"-").isdigit():
                part["label"] = Column.of(np.array(int(content), np.int64))
        elif suffix == ".npy":
            part[key] = npy.from_bytes(content)
        elif suffix == ".npz":
            part |= _unzip(content)
        else:
            try:
                part[key if key or not has_arrays else "arr_0"] = decode(content)
            except MisfitError:
                if not has_arrays:  # Beside arrays, a picture may be only a preview.
                    raise
    alone = [key for key in part if key != "label"]
    if len(alone) == 1 and not has_arrays:
        part[UNNAMED] = part.pop(alone[0])
    return part


def _unzip(content: bytes) -> Part:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        check_size("one sample", sum(member.file_size for member in members), MAX_HELD_BYTES)
        return {m.filename.removesuffix(".npy"): npy.from_bytes(archive.read(m)) for m in members}


def _split(path: str) -> tuple[str, str, str]:
    """Return the sample's stem, the array's name and the suffix."""
    folder, file = posixpath.split(posixpath.normpath(path))
    rest, suffix = posixpath.splitext(file)
    stem, _, key = rest.partition(".")
    return posixpath.join(folder, stem), key, suffix.lower()
