"""The one way in which a user's file becomes text."""

import json
from collections.abc import Iterator
from pathlib import Path


def decode(content: bytes, errors: str = "strict", encoding: str | None = None) -> str:
    """By default in any Unicode encoding, since PowerShell and Excel write UTF-16."""
    return _trimmed(content.decode(encoding or json.detect_encoding(content), errors))


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The same as a stream. Each line keeps its ending."""
    with path.open("rb") as start:
        encoding = encoding or json.detect_encoding(start.read(4))
    with path.open(encoding=encoding, newline="") as file:
        yield from map(_trimmed, file)


def _trimmed(text: str) -> str:
    """DOS tools end a file with ^Z."""
    return text.lstrip("\ufeff").rstrip("\x1a\0")
