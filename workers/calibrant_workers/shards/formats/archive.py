"""WebDataset's layout, in a tar or a zip: neighbouring files with the same stem make up one sample.

0001.jpg  0001.cls          a picture and its class
0001.npz                    arrays by name
0001.input_ids.npy          the array "input_ids"
"""

import io
import itertools
import posixpath
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import IO, NamedTuple

import numpy as np

from calibrant.spec.data import LABEL_NAMES, PICTURE_SUFFIXES
from calibrant.system.paths import is_hidden
from calibrant_workers.shards.column import UNNAMED, Column, DamagedSample, Part
from calibrant_workers.shards.errors import DamageError, MisfitError, parsing
from calibrant_workers.shards.formats import npy
from calibrant_workers.shards.formats.tarred import tar_files
from calibrant_workers.shards.formats.zipped import open_zip, read_member, zip_files
from calibrant_workers.shards.limits import MAX_HELD_BYTES, MAX_SAMPLE_BYTES, check_size
from calibrant_workers.shards.matching import is_side_file
from calibrant_workers.wording import listing

DecodePicture = Callable[[bytes], Column]

_ARRAY_SUFFIXES = frozenset({".npy", ".npz"})
_SUFFIXES = PICTURE_SUFFIXES | _ARRAY_SUFFIXES | {".cls"}
_FILE_BYTES = 512  # What holding even an empty one takes.


class _File(NamedTuple):
    stem: str
    key: str  # The name of its array.
    suffix: str
    content: bytes


def read_tar(
    file: IO[bytes], size: int, decode: DecodePicture, inputs: Iterable[str]
) -> Iterator[Part | DamagedSample]:
    return _samples(tar_files(file, size, _Wanted()), decode, set(inputs))


def read_zip(file: IO[bytes], decode: DecodePicture, inputs: Iterable[str]) -> Iterator[Part | DamagedSample]:
    return _samples(zip_files(file, _Wanted()), decode, set(inputs))


class _Wanted:
    """Judges each file by its header, since all of one stem are held together."""

    def __init__(self) -> None:
        self._stem, self._held = "", 0

    def __call__(self, path: str, size: int) -> bool:
        if is_hidden(posixpath.normpath(path)) or posixpath.splitext(path)[1].lower() not in _SUFFIXES:
            return False
        check_size(f'"{path}"', size, MAX_HELD_BYTES)
        stem = _sample_file(path, b"", set()).stem
        self._held = _FILE_BYTES + size + self._held * (is_same := stem == self._stem)
        self._stem = stem
        if is_same:
            check_size(f'the sample of all files named "{stem}.*"', self._held, MAX_SAMPLE_BYTES)
        return True


def _samples(
    entries: Iterator[tuple[str, bytes]], decode: DecodePicture, inputs: set[str]
) -> Iterator[Part | DamagedSample]:
    found = False
    named = (_sample_file(path, content, inputs) for path, content in entries)
    wanted = (file for file in named if not _is_about_the_set(file))
    for stem, group in itertools.groupby(wanted, lambda file: file.stem):
        for files in _separate(list(group), inputs):
            found = True
            try:
                part = _decode(files, decode)
            except DamageError as error:
                yield DamagedSample(f'"{stem}" cannot be read: {error}')
            else:
                own = files[0].key if len(files) == 1 and files[0].key not in inputs else ""
                name = ".".join(filter(None, (stem, own))) + files[0].suffix
                yield {key: replace(column, name=name) for key, column in part.items()}
    if not found:
        raise MisfitError("the archive holds no .npy or .npz arrays and no pictures")


def _is_about_the_set(file: _File) -> bool:
    """So is labels.npy, but not 7_label_2.npy."""
    name = posixpath.basename(file.stem)
    return not file.key and not any(map(str.isdigit, name)) and is_side_file(name + file.suffix)


def _separate(files: list[_File], inputs: set[str]) -> Iterator[list[_File]]:
    """Files such as cat.a.jpg and cat.b.jpg share a stem, but they are two samples."""
    if all(file.key and file.key not in inputs and file.suffix in PICTURE_SUFFIXES for file in files):
        yield from ([file] for file in files)
    elif any(file.suffix != ".cls" for file in files):
        yield files


def _decode(files: list[_File], decode: DecodePicture) -> Part:
    part: Part = {}
    has_arrays = any(file.suffix in _ARRAY_SUFFIXES for file in files)

    archives = sum(file.suffix == ".npz" for file in files)

    def add(arrays: Part) -> None:
        if part.keys() & arrays.keys() - set(LABEL_NAMES):
            names = listing(
                [".".join(filter(None, (file.stem, file.key))) + file.suffix for file in files], 3
            )
            raise MisfitError(
                f"{names} share a stem, so they are one sample, and it is ambiguous which is its input; "
                "keep only one, or give them different names before the first dot"
            )
        part.update(arrays)

    for _, key, suffix, content in files:
        if suffix == ".cls":
            if content.strip().removeprefix(b"-").isdigit():
                with parsing():
                    label = np.array(int(content), np.int64)
                part["label"] = Column.of(label)
            elif word := content.decode(errors="replace").strip():
                part["label"] = Column.of(np.array(word))
        elif suffix == ".npy":
            add({key: npy.from_bytes(content)})
        elif suffix == ".npz":
            add(_unzip(content, MAX_SAMPLE_BYTES // archives if archives > 1 else MAX_HELD_BYTES))
        else:
            try:
                add({key if key or not has_arrays else "arr_0": decode(content)})
            except MisfitError:
                if not has_arrays:  # Beside arrays, a picture may be only a preview.
                    raise
    alone = [key for key in part if key != "label"]
    if len(alone) == 1 and not has_arrays:
        part[UNNAMED] = part.pop(alone[0])
    return part


def _unzip(content: bytes, limit: int) -> Part:
    with open_zip(io.BytesIO(content)) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        check_size("one sample", sum(member.file_size for member in members), limit)
        return {m.filename.removesuffix(".npy"): npy.from_bytes(read_member(archive, m)) for m in members}


def _sample_file(path: str, content: bytes, inputs: set[str]) -> _File:
    folder, file = posixpath.split(posixpath.normpath(path))
    rest, suffix = posixpath.splitext(file)
    stem, _, key = rest.partition(".")
    while key[:1].isdigit() and key not in inputs:  # In frame.12.npy the number belongs to the sample.
        number, _, key = key.partition(".")
        stem += f".{number}"
    return _File(posixpath.join(folder, stem), key, suffix.lower(), content)
