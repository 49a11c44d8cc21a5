"""Telling a shard's format by its first bytes, since names are not always right."""

import os
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath
from typing import IO

from calibrant.spec.data import PICTURE_SUFFIXES
from calibrant_workers.shards.column import UNNAMED, DamagedSample, Part
from calibrant_workers.shards.errors import DamageError
from calibrant_workers.shards.formats import archive, npy, npz, polygraphy, safetensors
from calibrant_workers.shards.formats.zipped import open_zip
from calibrant_workers.shards.limits import MAX_HELD_BYTES, check_size

_PICTURES = (b"\xff\xd8\xff", b"\x89PNG", b"II*\0", b"MM\0*")
_COMPRESSED = (b"\x1f\x8b", b"BZh")


def read_parts(
    file: IO[bytes], name: str, decode: archive.DecodePicture, inputs: Collection[str]
) -> Iterator[Part | DamagedSample]:
    suffix = PurePosixPath(name).suffix.lower()
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    start = file.read(512)
    file.seek(0)
    if not start:
        raise DamageError("the file is empty")
    if start.startswith(npy.MAGIC):
        yield from npy.read_npy(file, size)
    elif start[257:262] == b"ustar" or start.startswith(_COMPRESSED) or suffix == ".tar":
        yield from archive.read_tar(file, size, decode, inputs)
    elif start.startswith(b"PK") and (suffix == ".npz" or _holds_inputs(file, inputs, suffix)):
        yield from npz.read_npz(file)
    elif start.startswith(b"PK"):
        yield from archive.read_zip(file, decode, inputs)
    elif safetensors.looks_like(start):
        yield from safetensors.read_safetensors(file, size)
    elif start.startswith(_PICTURES) or suffix in PICTURE_SUFFIXES:
        check_size("the picture", size, MAX_HELD_BYTES)
        yield {UNNAMED: decode(file.read(size))}
    elif suffix == ".json" or start.lstrip().startswith(b"["):
        yield from polygraphy.read_polygraphy(file, start)
    elif start.startswith(b"version https://git-lfs"):
        raise DamageError("it is a Git LFS pointer; run `git lfs pull`")
    elif start.startswith(b"\x80"):
        raise DamageError(
            "it looks pickled, and pickles are never loaded; save plain arrays with numpy.savez"
        )
    else:
        raise DamageError(f"it is not a {suffix or 'shard'} file")


def _holds_inputs(file: IO[bytes], inputs: Collection[str], suffix: str) -> bool:
    """Tell an .npz under another name from a zip of samples."""
    with open_zip(file) as zipped:
        names = zipped.namelist()
    only_arrays = all(name.endswith(".npy") for name in names)
    return only_arrays and (suffix != ".zip" or any(f"{name}.npy" in names for name in inputs))
