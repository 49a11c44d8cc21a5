"""Writing samples as shards in WebDataset's layout, small enough to spread one file over many workers."""

import io
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from calibrant_workers.shards.column import Array

_SHARD_SAMPLES = 64
_SHARD_BYTES = 64 << 20


@dataclass(frozen=True)
class Sample:
    name: str  # With no suffix, and unlike its neighbours' before any dot.
    files: dict[str, bytes]  # By suffix.

    @classmethod
    def of_arrays(cls, name: str, arrays: dict[str, Any], label_key: str, label: Any) -> "Sample":
        labels = {} if (array := _as_label(label)) is None else {label_key: array}
        np.savez(content := io.BytesIO(), allow_pickle=False, **labels | arrays)
        return cls(name, {".npz": content.getvalue()})

    @classmethod
    def of_picture(cls, name: str, content: bytes, label: Any) -> "Sample":
        """It is decoded where it is collected, by what it holds and not by its suffix."""
        array = _as_label(label)
        labels = {".cls": b"%d" % array} if array is not None and array.dtype.kind == "i" else {}
        return cls(name, {".png": content} | labels)


def _as_label(cell: Any) -> Array | None:
    """A class number, or else a text such as a transcript."""
    with suppress(ArithmeticError, TypeError, ValueError):
        if float(cell).is_integer():
            return np.array(int(float(cell)), np.int64)
    return np.array(cell) if isinstance(cell, str) and cell else None


def pack(samples: Iterable[Sample], paths: Iterator[Path]) -> Iterator[Path]:
    """Yield each shard once it is whole."""
    left = iter(samples)
    for first in left:
        with tarfile.open(path := next(paths), "w") as archive:
            for count, sample in enumerate(chain([first], left), 1):
                for suffix, content in sample.files.items():
                    member = tarfile.TarInfo(sample.name + suffix)
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
                if count == _SHARD_SAMPLES or archive.offset >= _SHARD_BYTES:
                    break
        yield path
