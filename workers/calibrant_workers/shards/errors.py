"""The two ways in which a shard can be wrong."""

import lzma
import struct
import tarfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from calibrant.errors import CalibrantError

# What the parsers of NumPy, Pillow and the standard library raise for damaged bytes.
_PARSER_ERRORS = (
    *(EOFError, IndexError, OSError, OverflowError, RuntimeError, SyntaxError, TypeError, ValueError),
    *(lzma.LZMAError, struct.error, tarfile.TarError, tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


class UnreadableShard(CalibrantError):  # noqa: N818
    """A damaged file. It is left out and named, and the job goes on."""

    def __init__(self, shard: str, reason: str) -> None:
        super().__init__("unreadable_shard", f"shard {shard}: {reason}")
        self.reason = reason


class DamageError(Exception):
    """Bytes that are not what their format says. The reader leaves the sample or the shard out."""


class MisfitError(Exception):
    """Sound data that the model cannot take. The reader adds the shard's name, and the job fails."""

    def __init__(self, cause: str, code: str = "data_mismatch") -> None:
        super().__init__(cause)
        self.code = code


@contextmanager
def parsing(cause: str = "") -> Iterator[None]:
    """Take a library's failure for damage. Put only its calls inside: a bug raises the same types."""
    try:
        yield
    except _PARSER_ERRORS as error:
        if isinstance(error, OSError) and error.errno:  # The system's, not the parser's.
            raise
        raise DamageError(cause or str(error) or "it is damaged") from error
