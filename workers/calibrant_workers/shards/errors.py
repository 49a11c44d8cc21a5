"""The two ways in which a shard can be wrong."""

import struct
import tarfile
import tokenize
import zipfile
import zlib

from calibrant.errors import CalibrantError

# What the parsers of NumPy, Pillow and the standard library raise for damaged bytes.
DAMAGE = (
    *(EOFError, OSError, OverflowError, RuntimeError, SyntaxError, TypeError, ValueError),
    *(struct.error, tarfile.TarError, tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


class UnreadableShard(CalibrantError):  # noqa: N818
    """A damaged file. It is left out and named, and the job goes on."""

    def __init__(self, shard: str, reason: str) -> None:
        super().__init__("unreadable_shard", f"shard {shard}: {reason}")
        self.reason = reason


class MisfitError(Exception):
    """Sound data that the model cannot take. The reader adds the shard's name, and the job fails."""

    def __init__(self, cause: str, code: str = "data_mismatch") -> None:
        super().__init__(cause)
        self.code = code
