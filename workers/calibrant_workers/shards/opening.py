"""Telling a shard's format by its first bytes, since names are not always right."""

from collections.abc import Iterator
from pathlib import Path

from calibrant_workers.shards.column import DamagedSample, Part
from calibrant_workers.shards.formats import npy, npz


def read_parts(path: Path, name: str) -> Iterator[Part | DamagedSample]:
    with path.open("rb") as file:
        start = file.read(512)
    if not start:
        raise EOFError("the file is empty")
    if start.startswith(npy.MAGIC):
        return npy.read_npy(path)
    return npz.read_npz(path)
