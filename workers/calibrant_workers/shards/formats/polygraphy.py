"""Polygraphy's saved inputs: a JSON list with an object for each batch, read one object at a time."""

import base64
import codecs
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from calibrant_workers.shards.column import Column, Part
from calibrant_workers.shards.errors import DamageError, MisfitError, parsing
from calibrant_workers.shards.formats import npy
from calibrant_workers.shards.formats.zipped import open_zip, read_member
from calibrant_workers.shards.limits import MAX_HELD_BYTES, check_size

_READ_CHARACTERS = 1 << 20
_GAP = re.compile(r"[\s,]*")


def read_polygraphy(file: IO[bytes], start: bytes) -> Iterator[Part]:
    # Unlike a TextIOWrapper, this leaves the file open.
    for entry in _entries(codecs.getreader(json.detect_encoding(start))(file)):
        if not isinstance(entry, dict):
            raise _other_json()
        yield {name: _column(name, value) for name, value in entry.items()}


def _entries(file: codecs.StreamReader) -> Iterator[Any]:
    text = _read(file, _READ_CHARACTERS).lstrip()
    if not text.startswith("["):
        raise _other_json()
    decoder, position = json.JSONDecoder(), 1
    while True:
        gap = _GAP.match(text, position)
        position = gap.end() if gap else position
        if text.startswith("]", position):
            return
        decoded = None
        with parsing(), suppress(json.JSONDecodeError):  # The rest of it may not have been read yet.
            decoded = decoder.raw_decode(text, position)
        if decoded is None:
            text, position = text[position:], 0
            check_size("one batch", len(text), MAX_HELD_BYTES)
            if not (more := _read(file, max(len(text), _READ_CHARACTERS))):
                raise DamageError("the JSON is cut short or malformed")
            text += more
        else:
            entry, position = decoded
            yield entry


def _read(file: codecs.StreamReader, characters: int) -> str:
    with parsing():
        return file.read(characters, characters)


def _column(name: str, value: Any) -> Column:
    if isinstance(value, dict) and "tensor" in value:
        raise MisfitError(
            f'input "{name}" is a pickled PyTorch tensor, which is never loaded; save NumPy arrays instead',
            "pickled_data",
        )
    if not isinstance(value, dict) or not isinstance(value.get("array"), str):
        raise _other_json()
    with parsing():
        content = base64.b64decode(value["array"])
    if content.startswith(b"PK"):  # Early releases wrapped each array in an .npz.
        with open_zip(io.BytesIO(content)) as archive:
            members = archive.infolist()
            if not members:
                raise DamageError(f'input "{name}" is an empty archive')
            check_size(f'input "{name}"', members[0].file_size, MAX_HELD_BYTES)
            content = read_member(archive, members[0])
    return npy.from_bytes(content)


def _other_json() -> MisfitError:
    return MisfitError("this JSON is not Polygraphy's list of batches, as `--save-inputs` writes it")
