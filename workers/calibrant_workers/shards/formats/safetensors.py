"""safetensors: a JSON header, then the arrays in C order. Read here so that rows go straight into batches."""

import json
import math
from collections.abc import Iterator
from typing import IO, Any

import ml_dtypes
import numpy as np

from calibrant_workers.shards.column import Column, Part
from calibrant_workers.shards.errors import DamageError, parsing
from calibrant_workers.shards.formats.npy import check_shape, in_file

_MAX_HEADER_BYTES = 100_000_000
_TYPES: dict[str, Any] = {
    "BOOL": "?",
    "BF16": ml_dtypes.bfloat16,
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
}


def looks_like(start: bytes) -> bool:
    return int.from_bytes(start[:8], "little") <= _MAX_HEADER_BYTES and start[8:9] == b"{"


def read_safetensors(file: IO[bytes], size: int) -> Iterator[Part]:
    with parsing():
        header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), size)))
    start = file.tell()
    header.pop("__metadata__", None)
    yield {name: _column(file, size, start, name, entry) for name, entry in header.items()}


def _column(source: IO[bytes], size: int, start: int, name: str, entry: Any) -> Column:
    match entry:
        case {"dtype": str(kind), "shape": list(sizes), "data_offsets": [int(first), int(last)]}:
            shape = tuple(sizes)
        case _:
            raise DamageError(f'its header lacks the dtype, shape or data_offsets of array "{name}"')
    check_shape(shape)
    if not 0 <= first <= last <= size - start:
        raise DamageError(f'array "{name}" is cut short')
    if kind not in _TYPES:  # Refused only if the model needs it.
        return in_file(source, start + first, shape, np.dtype("V1"))
    dtype = np.dtype(_TYPES[kind])
    if math.prod(shape) * dtype.itemsize != last - first:
        raise DamageError(f'array "{name}" does not hold as many values as its shape says')
    return in_file(source, start + first, shape, dtype)
