"""A file's SHA-256."""

import hashlib
from pathlib import Path

_PIECE_BYTES = 8 << 20  # A thread waits its turn for the GIL after each piece.


def file_sha256(path: Path) -> str:
    piece = min(path.stat().st_size + 1, _PIECE_BYTES)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256", _bufsize=piece).hexdigest()
