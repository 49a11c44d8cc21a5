"""The rows of a .txt, .jsonl, .csv, .tsv or .parquet file."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from pathlib import Path, PurePosixPath
from statistics import mode
from typing import Any

from calibrant.spec.data import LABEL_NAMES
from calibrant.system.text import decode
from calibrant_workers.shards.errors import DamageError, MisfitError, parsing
from calibrant_workers.shards.limits import MAX_HELD_BYTES, check_size
from calibrant_workers.wording import listing

DELIMITERS = "\t,;|"
_NO_DELIMITER = "\uffff"  # Unicode keeps it out of texts.
_TITLE_ROWS = 20
_JUDGED_ROWS = 200
_EVEN_SHARE = 0.8
_PARQUET_ROWS = 64

Records = list[tuple[int, list[str]]]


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
        return decode(content)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise MisfitError(f"line {line} is not UTF-8; save the file as UTF-8") from None


def _lines(text: str) -> Iterator[tuple[str, str]]:
    lines = enumerate(io.StringIO(text, newline=None), 1)
    return ((f"line {number}", line.strip()) for number, line in lines if line.strip())


def _plain(text: str, columns: Columns) -> Iterator[Row]:
    """A spreadsheet saves a table under this name too, with tabs."""
    rows = [line.split("\t") for _, line in islice(_lines(text), _TITLE_ROWS)]
    has_header = any(columns.places(cells) for number, cells in enumerate(rows) if cells[1:] or not number)
    if columns.named or columns.label or has_header or (rows[1:] and _usual_width(rows) > 1):
        return _separated(text, columns, "\t")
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
    delimiter = (_by_widths if columns.are_numbered else _by_header)(text, columns, usual)
    if (delimiter or usual) != "\t":
        return _table(records(text, delimiter), columns)
    # Spreadsheets quote cells, and GLUE's files have quotation marks that are only text.
    try:
        found = records(text, delimiter)
    except MisfitError:
        found = []
    if not found or any("\t" in cell for _, cells in found for cell in cells):
        found = records(text, delimiter, csv.QUOTE_NONE)
    elif not delimiter:
        _refuse_joined_lines(found, text)
    return _table(found, columns)


def _by_header(text: str, columns: Columns, usual: str) -> str | None:
    """The delimiter that shows the columns, since spreadsheets take theirs from the locale. None for one."""
    rows = {each: _first_rows(text, each) for each in usual + DELIMITERS}
    widths = {each: len(next(filter(columns.places, own), ())) for each, own in rows.items()}
    if not any(widths.values()):  # Then it only serves to name the columns that there are.
        widths = {each: min(map(len, own), default=0) for each, own in rows.items()}
    delimiter = max(widths, key=widths.__getitem__)
    return delimiter if widths[delimiter] > 1 else None


def _by_widths(text: str, columns: Columns, usual: str) -> str | None:
    """With no header, the delimiter is the one that parts nearly all rows alike. None for one column."""
    needed = max(int(each) for each in (*columns.named, columns.label or "") if each.isdecimal())
    rows = {each: _first_rows(text, each, _JUDGED_ROWS) for each in DELIMITERS}
    parting = [each for each, own in rows.items() if own and _usual_width(own) > 1]
    even = [each for each in parting if _is_even(rows[each])]
    if "\t" in even or (usual == "\t" and "\t" in parting):
        return "\t"
    if usual == "\t" and needed == 1 and "\t" not in text:
        return None
    if "," in parting and parting != [","] and all(map(_parts_only_numbers, rows[","])):
        parting, even = ([each for each in found if each != ","] for found in (parting, even))
    if len(likely := even or parting) > 1:
        raise MisfitError(
            f"it is ambiguous whether {' or '.join(map(repr, likely))} parts its columns; give it a header"
        )
    if likely and not even and needed == 1:
        raise MisfitError(
            f"its rows differ in their number of {likely[0]!r}, so it is ambiguous whether that parts "
            "columns; give it a header, or save one text a line as .txt"
        )
    return next(iter(likely), None)


def _first_rows(text: str, delimiter: str, count: int = _TITLE_ROWS) -> list[list[str]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    with suppress(csv.Error):
        return list(islice((cells for cells in reader if any(map(str.strip, cells))), count))
    return []


def _usual_width(rows: list[list[str]]) -> int:
    return mode(map(len, rows))


def _is_even(rows: list[list[str]]) -> bool:
    return [*map(len, rows)].count(_usual_width(rows)) >= _EVEN_SHARE * len(rows)


def _parts_only_numbers(cells: list[str]) -> bool:
    """As decimal commas do."""
    return all(left[-1:].isdigit() and right[:1].isdigit() for left, right in pairwise(cells))


def _refuse_joined_lines(found: Records, text: str) -> None:
    """Excel ends a row with CR LF, and a line inside a cell with LF. Nothing else tells the two apart."""
    ending = "\r" if "\r" in text else "\n"
    if line := next((line for line, cells in found if ending in cells[0]), None):
        raise MisfitError(
            f"line {line} opens a quotation mark that a later line closes, so it is ambiguous whether they "
            "are one text; save such texts as .csv, or one text a line as .txt with no header"
        )


def records(text: str, delimiter: str | None, quoting: Any = csv.QUOTE_MINIMAL) -> Records:
    """Those that are not blank, each with its first line's number."""
    stream = io.StringIO(text, newline="")
    reader = csv.reader(
        stream, delimiter=delimiter or _NO_DELIMITER, quoting=quoting, skipinitialspace=True, strict=True
    )
    found, line = [], 1
    try:
        for cells in reader:
            found += [(line, cells)] * any(map(str.strip, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise MisfitError(f"line {line} cannot be read ({error}); check its quotation marks") from None
    return found


def _table(found: Records, columns: Columns) -> Iterator[Row]:
    if not found:
        return
    if columns.are_numbered:
        width = _usual_width([cells for _, cells in found])
        start, header = 0, [str(number) for number in range(1, width + 1)]
    else:
        titles = next((n for n, (_, each) in enumerate(found[:_TITLE_ROWS]) if columns.places(each)), 0)
        start, header = titles + 1, found[titles][1]
    places = columns.require(header)
    for line, cells in found[start:]:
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
            found = (
                each
                for batch in file.iter_batches(_PARQUET_ROWS, columns=names)
                for each in batch.to_pylist()
            )
            for number, record in enumerate(found, 1):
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
