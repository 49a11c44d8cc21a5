"""The samples in raw files. Those that cannot be used are counted and named."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from calibrant.errors import CalibrantError
from calibrant.spec import JobSpec
from calibrant.spec.data import Preprocess
from calibrant_workers.raw.feeding import Feeder
from calibrant_workers.raw.numbers import NumberDecoder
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
        self,
        inputs: list[TensorSpec],
        spec: JobSpec,
        tokenizer: tuple[bytes, str] | None,
        *,
        has_numbers: bool = False,
        parts_pairs: bool = False,
        feeder: Feeder | None = None,
    ) -> None:
        """With `parts_pairs`, a query and its texts are samples of their own, for an embedding model."""
        steps, quality = spec.preprocess or Preprocess(), spec.quality
        self._feeder = feeder
        if feeder:  # It takes each text alone, with no padding.
            inputs, steps = feeder.inputs, steps.model_copy(update={"padding": "longest"})
        media = "audio" if steps.sample_rate else "pictures"
        self.kind = "text" if tokenizer else "numbers" if has_numbers else media
        self.seen, self.left_out = 0, list[str]()
        others = [*filter(None, (quality.group, *(each.label_key for each in quality.metrics)))]
        self._columns = Columns(steps.column, _USUAL_COLUMNS.get(self.kind, ()), spec.label_key, others)
        self._label_key, self._encoding = spec.label_keys[0], steps.encoding
        self._query_key = quality.group if parts_pairs and len(steps.column) == 2 else None
        # Most jobs need neither library.
        if tokenizer:
            from calibrant_workers.raw.text import TextEncoder

            self._encode = TextEncoder(*tokenizer, inputs, steps)
        elif has_numbers:
            self._numbers = NumberDecoder(inputs)
            named = steps.column or [each.name for each in inputs if inputs[1:]]
            self._columns = replace(self._columns, named=named, numbers=self._numbers.count)
        elif len(steps.column) > 1:
            raise CalibrantError("invalid_preprocess", "two columns are for pairs of texts; give a tokenizer")
        elif steps.sample_rate:
            from calibrant_workers.raw.audio import AudioDecoder

            self._decode = AudioDecoder(inputs, steps)

    def from_table(self, path: Path, name: str) -> Iterator[Sample]:
        read = partial(read_rows, path, name, self._columns, self._encoding)
        if self.kind in ("text", "numbers"):  # So that too many are refused before any is encoded.
            _check_count(self.seen + sum(1 for _ in islice(read(), MAX_SAMPLES + 1)))
        if self.kind == "text":
            return self._texts(read(), name)
        return (sample for _, samples in self._usable(read(), name, self._of_row) for sample in samples)

    def from_file(self, content: bytes, name: str) -> Iterator[Sample]:
        stem, suffix = posixpath.splitext(name)
        rows = [Row("")]
        usable = self._usable(rows, name, lambda _: self._media(Row(_HIDING.sub("_", stem)), content, suffix))
        return (sample for _, samples in usable for sample in samples)

    def _texts(self, rows: Iterable[Row], name: str) -> Iterator[Sample]:
        from calibrant_workers.raw.text import PADDED_TOGETHER, as_text

        in_windows = bool(self._feeder and self._feeder.continues_texts)
        texts = self._usable(rows, name, lambda row: as_text(row.cells, in_windows=in_windows))
        if in_windows:
            yield from (sample for row, text in texts for sample in self._windows(row, text))
            return
        texts = _parted(texts, self._query_key) if self._query_key else texts
        while group := list(islice(texts, 1 if self._feeder else PADDED_TOGETHER)):
            for (row, _), arrays in zip(group, self._encode([text for _, text in group]), strict=True):
                yield from self._samples(row, arrays)

    def _windows(self, row: Row, text: Any) -> Iterator[Sample]:
        for number, arrays in enumerate(self._encode.windows(text)):
            self.seen += number > 0
            _check_count(self.seen)
            place = f"window {number + 1} of {row.place}" if number else row.place
            yield from self._samples(replace(row, place=place), arrays)

    def _of_row(self, row: Row) -> Iterable[Sample]:
        if self.kind == "numbers":
            return self._samples(row, self._numbers(row.cells))
        return self._media(row, _embedded(row.cells[0]))

    def _media(self, row: Row, content: bytes, suffix: str = ".png") -> Iterable[Sample]:
        if self.kind == "audio":
            return self._samples(row, self._decode(content))
        return [Sample.of_picture(row.place, content, row.label, suffix)]

    def _samples(self, row: Row, arrays: dict[str, Any]) -> Iterator[Sample]:
        for place, feeds in self._feeder(arrays) if self._feeder else [("", arrays)]:
            yield Sample.of_arrays(row.place + place, feeds, {self._label_key: row.label} | row.others)

    def _usable(
        self, rows: Iterable[Row], name: str, decode: Callable[[Row], Decoded]
    ) -> Iterator[tuple[Row, Decoded]]:
        for row in rows:
            self.seen += 1
            _check_count(self.seen)
            try:
                if row.fault:
                    raise DamageError(row.fault)
                decoded = decode(row)
            except DamageError as error:
                self.left_out.append(f"{name} {row.place}".strip() + f" ({error})")
            else:
                yield row, decoded


def _check_count(samples: int) -> None:
    if samples > MAX_SAMPLES:
        message = f"it brings the data past {MAX_SAMPLES:,} samples; a few hundred are enough"
        raise MisfitError(message, "shard_too_large")


def _parted(pairs: Iterable[tuple[Row, Any]], key: str) -> Iterator[tuple[Row, Any]]:
    """Each group's query comes before its first text, whose label it has and does not use."""
    seen: set[int] = set()
    for row, (query, text) in pairs:
        group = row.others.get(key, query)
        if (mark := hash(str(group))) not in seen:
            seen.add(mark)
            yield replace(row, place=f"the query in {row.place}"), query
        yield row, text


def _embedded(cell: Any) -> bytes:
    """Hugging Face datasets keep a file as its `bytes` beside its `path`."""
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    if not isinstance(content, bytes):
        raise DamageError("it does not hold the file's bytes")
    return content
