"""The rows of a .txt, .jsonl, .csv, .tsv or .parquet file."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from calibrant.spec.data import LABEL_NAMES
from calibrant_workers.shards.errors import DamageError, MisfitError, parsing
from calibrant_workers.shards.limits import MAX_HELD_BYTES, check_size
from calibrant_workers.wording import listing

_DELIMITERS = "\t,;|"
_TITLE_ROWS = 20
_PARQUET_ROWS = 64


@dataclass(frozen=True)
class Columns:
    named: Sequence[str]  # Numbers count the columns of a table that has no header.
    usual: Sequence[str]  # What a single column is called, if none is named.
    label: str | None

    @property
    def are_numbered(self) -> bool:
        return bool(self.named) and all(each.isdecimal() for each in self.named)

    def places(self, header: Iterable[str]) -> tuple[list[int], int | None] | None:
        """Of the columns and of the label, or None if a column is missing."""
        known = {name.strip().casefold(): place for place, name in reversed(list(enumerate(header)))}

        def first(names: Iterable[str]) -> int | None:
            return next((known[each.casefold()] for each in names if each.casefold() in known), None)

        found = [first([name]) for name in self.named] or [first(self.usual)]
        label = first([self.label] if self.label else LABEL_NAMES)
        return None if None in found else ([each or 0 for each in found], label)

    def require(self, header: Sequence[str]) -> tuple[list[int], int | None]:
        if not (places := self.places(header)):
            wanted = listing(self.named) if self.named else " or ".join(f'"{each}"' for each in self.usual)
            raise MisfitError(
                f"it lacks the column {wanted}, and has {listing([each[:40] for each in header])}; set "
                "preprocess.column to a name or, for a table with no header, to a number from 1"
            )
        if self.label and places[1] is None:
            raise MisfitError(f'label_key is "{self.label}", but the columns are {listing(header)}')
        return places


@dataclass(frozen=True)
class Row:
    place: str  # Such as "line 7".
    cells: tuple[Any, ...] = ()
    label: Any = None
    fault: str | None = None


def read_rows(path: Path, name: str, columns: Columns) -> Iterator[Row]:
    suffix = PurePosixPath(name).suffix.lower()
    if suffix == ".parquet":
        return _parquet(path, columns)
    return _TEXT_FORMATS[suffix](_text(path.read_bytes()), columns)


def _text(content: bytes) -> str:
    try:
        return content.decode(json.detect_encoding(content)).rstrip("\x1a\0")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise MisfitError(f"line {line} is not UTF-8; save the file as UTF-8") from None


def _lines(text: str) -> Iterator[tuple[str, str]]:
    lines = enumerate(io.StringIO(text, newline=None), 1)
    return ((f"line {number}", line.strip()) for number, line in lines if line.strip())


def _plain(text: str, columns: Columns) -> Iterator[Row]:
    if len(columns.named) > 1 or columns.label:
        raise MisfitError("a .txt file has one text a line, and no columns; save pairs or labels as .tsv")
    return (Row(place, (line,)) for place, line in _lines(text))


def _json_lines(text: str, columns: Columns) -> Iterator[Row]:
    is_settled = False
    for place, line in _lines(text):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            yield Row(place, fault="it is not a JSON object")
        elif places := columns.places(record) if is_settled else columns.require(list(record)):
            is_settled = True
            yield _row(place, list(record.values()), places)
        else:
            yield Row(place, fault="it lacks the column")


def _separated(text: str, columns: Columns, usual: str) -> Iterator[Row]:
    """The delimiter is the one that shows the columns, since spreadsheets take theirs from the locale."""

    def width(delimiter: str) -> tuple[bool, int]:
        rows = []
        with suppress(csv.Error):
            rows = list(islice(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter), _TITLE_ROWS))
        header = next(filter(columns.places, rows), None) if not columns.are_numbered else None
        least = min(map(len, filter(None, rows)), default=0)
        # With no header, texts may well have more commas than the rows have cells.
        return bool(header) or (columns.are_numbered and delimiter == usual and least > 1), len(
            header or ()
        ) or least

    delimiter = max(usual + _DELIMITERS, key=width)
    if delimiter != "\t":
        return _table(_records(text, delimiter, csv.QUOTE_MINIMAL), delimiter, columns)
    # Spreadsheets quote cells, and GLUE's files have quotation marks that are only text.
    with suppress(MisfitError):
        records = _records(text, delimiter, csv.QUOTE_MINIMAL)
        if not any(delimiter in cell for _, cells in records for cell in cells):
            return _table(records, delimiter, columns)
    return _table(_records(text, delimiter, csv.QUOTE_NONE), delimiter, columns)


def _records(text: str, delimiter: str, quoting: Any) -> list[tuple[int, list[str]]]:
    """Those that are not blank, each with its first line's number."""
    stream = io.StringIO(text, newline="")
    reader = csv.reader(stream, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    records, line = [], 1
    try:
        for cells in reader:
            records += [(line, cells)] * any(map(str.strip, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise MisfitError(f"line {line} cannot be read ({error}); check its quotation marks") from None
    return records


def _table(records: list[tuple[int, list[str]]], delimiter: str, columns: Columns) -> Iterator[Row]:
    if not records:
        return
    if columns.are_numbered:
        start, header = 0, [str(number) for number in range(1, len(records[0][1]) + 1)]
    else:
        titles = next((n for n, (_, each) in enumerate(records[:_TITLE_ROWS]) if columns.places(each)), 0)
        start, header = titles + 1, records[titles][1]
    places = columns.require(header)
    for line, cells in records[start:]:
        if len(header) == 1:
            cells = [delimiter.join(cells)]
        if any(map(str.strip, cells[len(header) :])):
            yield Row(f"line {line}", fault=f"it has {len(cells)} cells for {len(header)} columns")
        elif cells != header or columns.are_numbered:  # Files that were joined repeat their header.
            yield _row(f"line {line}", [*map(str.strip, cells), *[""] * len(header)], places)


def _parquet(path: Path, columns: Columns) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with parsing(), pyarrow.parquet.ParquetFile(path) as file:
            header = file.schema_arrow.names
            wanted, label = columns.require(header)
            for group in range(file.num_row_groups):
                check_size("a row group", file.metadata.row_group(group).total_byte_size, MAX_HELD_BYTES)
            names = list(dict.fromkeys(header[each] for each in (*wanted, label) if each is not None))
            records = (
                each
                for batch in file.iter_batches(_PARQUET_ROWS, columns=names)
                for each in batch.to_pylist()
            )
            for number, record in enumerate(records, 1):
                yield _row(f"row {number}", [record.get(name) for name in header], (wanted, label))
    except pyarrow.ArrowException as error:
        raise DamageError(str(error)) from error


def _row(place: str, cells: list[Any], places: tuple[list[int], int | None]) -> Row:
    wanted, label = places
    return Row(place, tuple(cells[each] for each in wanted), None if label is None else cells[label])


_TEXT_FORMATS: dict[str, Callable[[str, Columns], Iterator[Row]]] = {
    ".txt": _plain,
    ".jsonl": _json_lines,
    ".csv": partial(_separated, usual=","),
    ".tsv": partial(_separated, usual="\t"),
}
