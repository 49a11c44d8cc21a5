"""Writing samples as shards in WebDataset's layout, small enough to spread one file over many workers."""

import io
import posixpath
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from calibrant_workers.arrays import Array

_SHARD_SAMPLES = 64
_SHARD_BYTES = 64 << 20
_LEAST_SAMPLES = 32  # The largest batch of a default profile.
_NAMES_PER_ENDING = 16


@dataclass(frozen=True)
class Sample:
    name: str  # With no suffix.
    files: dict[str, bytes]  # By suffix.

    @classmethod
    def of_arrays(cls, name: str, arrays: dict[str, Any], cells: dict[str, Any]) -> "Sample":
        """`cells` are its labels and its group, by key."""
        labels = {key: array for key, cell in cells.items() if (array := _as_label(cell)) is not None}
        np.savez(content := io.BytesIO(), allow_pickle=False, **labels | arrays)
        return cls(name, {".npz": content.getvalue()})

    @classmethod
    def of_picture(cls, name: str, content: bytes, label: Any, suffix: str) -> "Sample":
        """It is decoded where it is collected, by what it holds and not by its suffix."""
        array = _as_label(label)
        labels = {} if array is None else {".cls": str(array).encode()}
        return cls(name, {suffix: content} | labels)


def _as_label(cell: Any) -> Array | None:
    """As it is, so that the metric can say what is wrong with it. A blank cell is no label."""
    with suppress(ArithmeticError, TypeError, ValueError):
        if (number := int(float(cell))) == float(cell) and str(cell) in (f"{number}", f"{number}.0"):
            return np.array(number, np.int64)
    if cell is None or not str(cell).strip():
        return None
    with suppress(ValueError):  # A ragged list.
        if not (array := np.array(cell)).dtype.hasobject:
            return array
    return np.array(str(cell))


def pack(samples: Iterable[Sample], paths: Iterator[Path], *, ends_by_name: bool) -> Iterator[Path]:
    """Yield each shard once it is whole.

    With `ends_by_name`, names decide where shards end, so that most stay the same when a file comes or goes.
    """
    left = iter(samples)
    for first in left:
        with tarfile.open(path := next(paths), "w") as archive:
            previous = None
            for count, sample in enumerate(chain([first], left), 1):
                folder, file = posixpath.split(sample.name)
                stem = folder, file.partition(".")[0]
                # Neighbours of one stem would be read as one sample.
                name, previous = f"{count}/{sample.name}" if stem == previous else sample.name, stem
                for suffix, content in sample.files.items():
                    member = tarfile.TarInfo(name + suffix)
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
                is_ending = ends_by_name and not zlib.crc32(sample.name.encode()) % _NAMES_PER_ENDING
                if (
                    count >= (_LEAST_SAMPLES if is_ending else _SHARD_SAMPLES)
                    or archive.offset >= _SHARD_BYTES
                ):
                    break
        yield path
