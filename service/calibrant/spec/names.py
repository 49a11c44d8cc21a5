"""A model's name, which is also a folder in the store and a part of URLs."""

import re
import unicodedata
from pathlib import PurePosixPath

_MAX_BYTES = 128
_SAYS_NOTHING = re.compile(r"model|onnx|[0-9a-f]{40,}|snapshots|uploads")


def tidy_name(text: str) -> str:
    name = re.sub(r"[^\w.+-]+", "-", unicodedata.normalize("NFC", text)).lstrip(".+-")
    return name.encode()[:_MAX_BYTES].decode(errors="ignore").rstrip(".-")


def check_name(text: str) -> str:
    name = unicodedata.normalize("NFC", text)
    if not name or name != tidy_name(name):
        raise ValueError(
            f"a name has up to {_MAX_BYTES} letters, digits, dots, dashes and underscores, "
            f'and starts and ends with a letter or a digit; try "{tidy_name(name) or "model"}"'
        )
    return name


def name_from_location(location: str) -> str:
    """Name a model after its file, or after its folder when the file is just model.onnx."""
    path = PurePosixPath(location.rpartition("://")[2].replace("\\", "/"))
    names = (tidy_name(part) for part in (path.stem, *reversed(path.parent.parts[-2:])))
    return next((name for name in names if name and not _SAYS_NOTHING.fullmatch(name)), "model")
