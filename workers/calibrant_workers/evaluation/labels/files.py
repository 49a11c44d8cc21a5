"""What all label files share: reading their text, and finding a sample in them by its name."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Generic, TypeVar

from calibrant.errors import CalibrantError
from calibrant.sources.reader import SourceFile, Sources
from calibrant.system.text import decode
from calibrant_workers.evaluation.metrics.base import LabelError

MAX_LABEL_BYTES = 256 << 20
Entry = TypeVar("Entry")


def unreadable(file: SourceFile, cause: str) -> CalibrantError:
    return CalibrantError("invalid_labels", f"{file.name} cannot be used: {cause}")


def read_bytes(sources: Sources, file: SourceFile, scratch: Path) -> bytes:
    if file.size > MAX_LABEL_BYTES:
        raise unreadable(
            file, f"it is over the limit of {MAX_LABEL_BYTES >> 20} MiB; keep only what is evaluated"
        )
    with sources.open(file, scratch) as opened:
        return opened.read_bytes() if isinstance(opened, Path) else opened.read(file.size)


def as_text(content: bytes, file: SourceFile, encoding: str | None = None) -> str:
    """With \\n for every kind of line end."""
    try:
        text = decode(content, encoding=encoding)
    except UnicodeError:
        raise unreadable(file, f"it is not {encoding or 'Unicode'} text; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


class ByName(Generic[Entry]):
    """Names are compared without their suffix, and by as many folders as it takes to tell them apart."""

    def __init__(self, entries: Iterable[tuple[str, Entry]], where: str) -> None:
        self._where = where
        self._by_stem: dict[str, list[tuple[list[str], Entry]]] = defaultdict(list)
        for name, entry in entries:
            path = PurePosixPath(name.strip().replace("\\", "/"))
            for stem in {path.name, path.stem}:
                self._by_stem[stem].append((_folders(path), entry))

    def __contains__(self, name: str) -> bool:
        return PurePosixPath(name).stem in self._by_stem

    def find(self, name: str) -> Entry:
        path = PurePosixPath(name)
        found = self._by_stem.get(path.name) or self._by_stem.get(path.stem)
        if not found:
            example = next(iter(self._by_stem), "nothing")
            cause = f'has no "{path.stem}"' if name else "goes by file names, and the sample has none"
            raise LabelError(f'{self._where} {cause}; it has names such as "{example[:100]}"')
        depths = [sum(map(str.__eq__, _folders(path), folders)) for folders, _ in found]
        if depths.count(max(depths)) > 1:
            raise LabelError(f'{self._where} has "{path.stem}" more than once')
        return found[depths.index(max(depths))][1]


def _folders(path: PurePosixPath) -> list[str]:
    return list(reversed(path.parent.parts))
