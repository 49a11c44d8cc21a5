"""The samples in raw files. Those that cannot be used are counted and named."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from calibrant.spec.data import DataOptions, Preprocess
from calibrant_workers.raw.packing import Sample
from calibrant_workers.shards.errors import DamageError, MisfitError
from calibrant_workers.shards.tables import Columns, Row, read_rows
from calibrant_workers.signature import TensorSpec

MAX_SAMPLES = 200_000
_USUAL_COLUMNS = {"text": ("text", "sentence"), "audio": ("audio",), "pictures": ("image", "img")}
_HIDING = re.compile(r"(?<![^/])\.")  # A file may be given by a hidden name, but an archive's are skipped.

Decoded = TypeVar("Decoded")


class RawReader:
    def __init__(
        self, inputs: list[TensorSpec], spec: DataOptions, tokenizer: tuple[bytes, str] | None
    ) -> None:
        steps = spec.preprocess or Preprocess()
        self.kind = "text" if tokenizer else "audio" if steps.sample_rate else "pictures"
        self.seen, self.left_out = 0, list[str]()
        self._columns = Columns(steps.column, _USUAL_COLUMNS[self.kind], spec.label_key)
        self._label_key = spec.label_keys[0]
        # Most jobs need neither library.
        if tokenizer:
            from calibrant_workers.raw.text import TextEncoder

            self._encode = TextEncoder(*tokenizer, inputs, steps)
        elif steps.sample_rate:
            from calibrant_workers.raw.audio import AudioDecoder

            self._decode = AudioDecoder(inputs, steps)

    def from_table(self, path: Path, name: str) -> Iterator[Sample]:
        rows = read_rows(path, name, self._columns)
        if self.kind == "text":
            return self._texts(rows, name)
        samples = self._usable(
            rows, name, lambda row: self._media(row.place, _embedded(row.cells[0]), row.label)
        )
        return (sample for _, sample in samples)

    def from_file(self, content: bytes, name: str) -> Iterator[Sample]:
        stem, suffix = posixpath.splitext(name)
        stem = _HIDING.sub("_", stem)
        samples = self._usable([Row("")], name, lambda _: self._media(stem, content, None, suffix))
        return (sample for _, sample in samples)

    def _texts(self, rows: Iterable[Row], name: str) -> Iterator[Sample]:
        from calibrant_workers.raw.text import PADDED_TOGETHER, as_text

        # All are read first, so that too many are refused before any is encoded.
        texts = iter(list(self._usable(rows, name, lambda row: as_text(row.cells))))
        while group := list(islice(texts, PADDED_TOGETHER)):
            for (row, _), arrays in zip(group, self._encode([text for _, text in group]), strict=True):
                yield Sample.of_arrays(row.place, arrays, self._label_key, row.label)

    def _media(self, name: str, content: bytes, label: Any, suffix: str = ".png") -> Sample:
        if self.kind == "audio":
            return Sample.of_arrays(name, self._decode(content), self._label_key, label)
        return Sample.of_picture(name, content, label, suffix)

    def _usable(
        self, rows: Iterable[Row], name: str, decode: Callable[[Row], Decoded]
    ) -> Iterator[tuple[Row, Decoded]]:
        for row in rows:
            self.seen += 1
            if self.seen > MAX_SAMPLES:
                message = f"it brings the data past {MAX_SAMPLES:,} samples; a few hundred are enough"
                raise MisfitError(message, "shard_too_large")
            try:
                if row.fault:
                    raise DamageError(row.fault)
                decoded = decode(row)
            except DamageError as error:
                self.left_out.append(f"{name} {row.place}".strip() + f" ({error})")
            else:
                yield row, decoded


def _embedded(cell: Any) -> bytes:
    """Hugging Face datasets keep a file as its `bytes` beside its `path`."""
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    if not isinstance(content, bytes):
        raise DamageError("it does not hold the file's bytes")
    return content
