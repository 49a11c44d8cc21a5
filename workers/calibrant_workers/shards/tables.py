"""The rows of a .txt, .jsonl, .csv, .tsv or .parquet file, read as a stream."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice, pairwise
from pathlib import Path, PurePosixPath
from statistics import mode
from typing import Any

from calibrant.spec.data import LABEL_NAMES
from calibrant.system.text import read_lines
from calibrant_workers.shards.errors import DamageError, MisfitError, parsing
from calibrant_workers.shards.limits import MAX_HELD_BYTES, check_size
from calibrant_workers.wording import listing

DELIMITERS = "\t,;|"
_NO_DELIMITER = "\uffff"  # Unicode keeps it out of texts.
_TITLE_ROWS = 20
_JUDGED_ROWS = 200
_EVEN_SHARE = 0.8
_PARQUET_ROWS = 64

_MOST_CELL = 1 << 24  # Characters. An open quotation mark would take in the whole file.
_INDEX_NAMES = ("", "id", "index", "unnamed: 0", "__index_level_0__")
_TOTAL = re.compile(r"(grand )?(totals?|totale|totaal|sum|summe|gesamt(summe|ergebnis)?):?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)

Lines = Callable[[], Iterator[str]]  # Each call reads the file from its start.
Records = Iterator[tuple[int, list[str]]]

csv.field_size_limit(_MOST_CELL)


@dataclass(frozen=True)
class Places:
    cells: list[int]
    label: int | None
    others: dict[str, int]


@dataclass(frozen=True)
class Columns:
    named: Sequence[str]  # Numbers count the columns of a table that has no header.
    usual: Sequence[str]  # What a single column is called, if none is named.
    label: str | None
    others: Sequence[str] = ()  # Read where the table has them, as a metric's own labels and groups are.
    numbers: int | None = None  # How many columns of numbers to take if none is named, or 0 for any number.
    has_header: bool = True

    @property
    def are_numbered(self) -> bool:
        return all(each.isdecimal() for each in self.named) and bool(self.named or not self.has_header)

    @property
    def takes_the_rest(self) -> bool:
        """As numbers, whatever their names."""
        return self.numbers is not None and not self.named

    def places(self, header: Iterable[str]) -> Places | None:
        """None if a column is missing."""
        names = [name.strip().casefold() for name in header]

        def first(wanted: Iterable[str]) -> int | None:
            return next((names.index(each.casefold()) for each in wanted if each.casefold() in names), None)

        label = first([self.label] if self.label else LABEL_NAMES)
        others = {name: place for name in self.others if (place := first([name])) is not None}
        if self.takes_the_rest:
            rest = [
                n
                for n, name in enumerate(names)
                if name not in _INDEX_NAMES and n not in (label, *others.values())
            ]
            is_data = self.has_header and _are_values([names[n] for n in rest])
            return (
                Places(rest, label, others)
                if rest and self.numbers in (0, len(rest)) and not is_data
                else None
            )
        found = [first([name]) for name in self.named] or [first(self.usual)]
        return None if None in found else Places([each or 0 for each in found], label, others)

    def require(self, header: Sequence[str]) -> Places:
        if not (places := self.places(header)):
            own = listing([each[:40] for each in header])
            if self.takes_the_rest:
                taken = "one number" if self.numbers == 1 else f"{self.numbers or 'only'} numbers"
                raise MisfitError(
                    f"the model takes {taken} from a row, but the columns are {own}; name the model's in "
                    "preprocess.column, or a label's in label_key; with no header, count from 1"
                )
            missing = [each for each in self.named if not replace(self, named=[each]).places(header)]
            wanted = listing(missing) if missing else " or ".join(f'"{each}"' for each in self.usual)
            raise MisfitError(
                f"it lacks the column {wanted}, and has {own}; set "
                "preprocess.column to a name or, for a table with no header, to a number from 1"
            )
        if self.label and places.label is None:
            raise MisfitError(f'label_key is "{self.label}", but the columns are {listing(header)}')
        return places


@dataclass(frozen=True)
class Row:
    place: str  # Such as "line 7".
    cells: tuple[Any, ...] = ()
    label: Any = None
    others: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None


def read_rows(path: Path, name: str, columns: Columns, encoding: str | None = None) -> Iterator[Row]:
    suffix = PurePosixPath(name).suffix.lower()
    if suffix == ".parquet":
        return _parquet(path, columns)
    return _TEXT_FORMATS[suffix](partial(_decoded, path, encoding), columns)


def _decoded(path: Path, encoding: str | None) -> Iterator[str]:
    number = 1
    try:
        for line in read_lines(path, encoding):
            yield line
            number += 1
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):  # It has the piece that was read ahead.
            number += error.object.count(b"\n", 0, error.start)
        raise MisfitError(
            f"line {number} is not {encoding or 'UTF-8'}; save the file as UTF-8, or set "
            "preprocess.encoding, such as cp1252 for Excel's CSV in Western Europe and America"
        ) from None


def _lines(text: Lines) -> Iterator[tuple[str, str]]:
    return ((f"line {number}", line.strip()) for number, line in enumerate(text(), 1) if line.strip())


def _are_values(cells: list[str]) -> bool:
    """And so no header, unless they count from 0, as pandas names an array's columns."""
    return all(map(_NUMBER.fullmatch, cells)) and (cells != [*map(str, range(len(cells)))] or not cells[1:])


def _plain(text: Lines, columns: Columns) -> Iterator[Row]:
    """A spreadsheet saves a table under this name too, with tabs."""
    rows = [line.split("\t") for _, line in islice(_lines(text), _TITLE_ROWS)]
    has_header = any(columns.places(cells) for number, cells in enumerate(rows) if cells[1:] or not number)
    if columns.named or columns.label or has_header or (rows[1:] and _usual_width(rows) > 1):
        return _separated(text, columns, "\t")
    return (Row(place, (line,)) for place, line in _lines(text))


def _json_lines(text: Lines, columns: Columns) -> Iterator[Row]:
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


def _separated(text: Lines, columns: Columns, usual: str) -> Iterator[Row]:
    if columns.takes_the_rest:
        first = next(_lines(text), ("", ""))[1]
        cells = [cell for each in re.split(f"[{DELIMITERS}]", first) if (cell := each.strip(' "'))]
        columns = replace(columns, has_header=not ((columns.label or "").isdecimal() or _are_values(cells)))
    delimiter = (_by_widths if columns.are_numbered else _by_header)(text, columns, usual)
    is_quoted = (delimiter or usual) != "\t" or _is_quoted(text, delimiter)
    found = records(text(), delimiter, csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE)
    if columns.numbers is not None and delimiter == ";":  # Then a comma is the decimal point.
        found = (
            (line, [c.replace(",", ".") if _NUMBER.fullmatch(c) else c for c in cells])
            for line, cells in found
        )
    return _table(found, columns)


def _is_quoted(text: Lines, delimiter: str | None) -> bool:
    """Spreadsheets quote cells between tabs, and GLUE's files have quotation marks that are only text."""
    try:
        if any("\t" in cell for _, cells in records(text(), delimiter) for cell in cells):
            return False
    except MisfitError:
        return False
    if not delimiter:
        _refuse_joined_lines(text)
    return True


def _by_header(text: Lines, columns: Columns, usual: str) -> str | None:
    """The delimiter that shows the columns, since spreadsheets take theirs from the locale. None for one."""
    rows = {each: _first_rows(text, each) for each in usual + DELIMITERS}
    widths = {each: len(next(filter(columns.places, own), ())) for each, own in rows.items()}
    if not any(widths.values()):  # Then it only serves to name the columns that there are.
        widths = {each: min(map(len, own), default=0) for each, own in rows.items()}
    elif columns.takes_the_rest and max(widths.values()) == 1:  # Any line that is left whole fits one number.
        widths = {each: _header_width(own) for each, own in rows.items()}
    delimiter = max(widths, key=widths.__getitem__)
    return delimiter if widths[delimiter] > 1 else None


def _by_widths(text: Lines, columns: Columns, usual: str) -> str | None:
    """With no header, the delimiter is the one that parts nearly all rows alike. None for one column."""
    given = [int(each) for each in (*columns.named, columns.label or "") if each.isdecimal()]
    needed = max(given, default=columns.numbers)
    rows = {each: _first_rows(text, each, _JUDGED_ROWS) for each in DELIMITERS}
    parting = [each for each, own in rows.items() if own and _usual_width(own) > 1]
    even = [each for each in parting if _is_even(rows[each])]
    if "\t" in even or (usual == "\t" and "\t" in parting):
        return "\t"
    if usual == "\t" and needed == 1 and not any("\t" in line for line in text()):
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


def _first_rows(text: Lines, delimiter: str, count: int = _TITLE_ROWS) -> list[list[str]]:
    """Of each cell only its ends, which show a name or a number."""
    reader = csv.reader(text(), delimiter=delimiter, skipinitialspace=True)
    rows = ([c if len(c) < 512 else c[:256] + c[-256:] for c in cells] for cells in reader)
    with suppress(csv.Error):
        return list(islice((cells for cells in rows if any(map(str.strip, cells))), count))
    return []


def _usual_width(rows: list[list[str]]) -> int:
    return mode(map(len, rows))


def _header_width(rows: list[list[str]]) -> int:
    """The usual one, if a row of that width has a word. Decimal commas part no header."""
    width = _usual_width(rows or [[]])
    return width if any(cell[:1].isalpha() for row in rows if len(row) == width for cell in row) else 1


def _is_even(rows: list[list[str]]) -> bool:
    return [*map(len, rows)].count(_usual_width(rows)) >= _EVEN_SHARE * len(rows)


def _parts_only_numbers(cells: list[str]) -> bool:
    """As decimal commas do."""
    return all(left[-1:].isdigit() and right[:1].isdigit() for left, right in pairwise(cells))


def _refuse_joined_lines(text: Lines) -> None:
    """Excel ends a row with CR LF, and a line inside a cell with LF. Nothing else tells the two apart."""
    ending = "\r" if any("\r" in line for line in text()) else "\n"
    if line := next((line for line, cells in records(text(), None) if ending in cells[0]), None):
        raise MisfitError(
            f"line {line} opens a quotation mark that a later line closes, so it is ambiguous whether they "
            "are one text; save such texts as .csv, or one text a line as .txt with no header"
        )


def records(lines: Iterable[str], delimiter: str | None, quoting: Any = csv.QUOTE_MINIMAL) -> Records:
    """Those that are not blank, each with its first line's number."""
    reader = csv.reader(
        lines, delimiter=delimiter or _NO_DELIMITER, quoting=quoting, skipinitialspace=True, strict=True
    )
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        advice = (
            "check its quotation marks"
            if reader.line_num > line or "limit" not in str(error)
            else "shorten it"
        )
        raise MisfitError(f"line {line} cannot be read ({error}); {advice}") from None


def _table(found: Records, columns: Columns) -> Iterator[Row]:
    first = list(islice(found, _TITLE_ROWS))
    if not first:
        return
    width = _usual_width([cells for _, cells in first])
    if columns.are_numbered:
        start, header = 0, [str(number) for number in range(1, width + 1)]
    else:
        # A title would pass for the header of one number.
        rows = [
            n for n, (_, each) in enumerate(first) if each[1:] or width == 1 or not columns.takes_the_rest
        ]
        titles = next((n for n in rows if columns.places(first[n][1])), rows[0])
        start, header = titles + 1, first[titles][1]
    places = columns.require(header)
    for (line, cells), (following, _) in pairwise(chain(first[start:], found, [(0, [])])):
        if not following and header[1:] and _TOTAL.fullmatch(next(filter(None, map(str.strip, cells)))):
            yield Row(f"line {line}", fault="it holds the totals")
        elif any(map(str.strip, cells[len(header) :])):
            yield Row(f"line {line}", fault=f"it has {len(cells)} cells for {len(header)} columns")
        elif cells != header or columns.are_numbered:  # Files that were joined repeat their header.
            yield _row(f"line {line}", [*map(str.strip, cells), *[""] * len(header)], places)


def _parquet(path: Path, columns: Columns) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with parsing(), pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20) as file:
            header = file.schema_arrow.names
            places = columns.require(header)
            for group in range(file.num_row_groups):
                check_size("a row group", file.metadata.row_group(group).total_byte_size, MAX_HELD_BYTES)
            used = *places.cells, places.label, *places.others.values()
            names = list(dict.fromkeys(header[each] for each in used if each is not None))
            found = (
                each
                for batch in file.iter_batches(_PARQUET_ROWS, columns=names)
                for each in batch.to_pylist()
            )
            for number, record in enumerate(found, 1):
                yield _row(f"row {number}", [record.get(name) for name in header], places)
    except pyarrow.ArrowException as error:
        raise DamageError(str(error)) from error


def _row(place: str, cells: list[Any], places: Places) -> Row:
    label = None if places.label is None else cells[places.label]
    others = {name: cells[each] for name, each in places.others.items()}
    return Row(place, tuple(cells[each] for each in places.cells), label, others)


_TEXT_FORMATS: dict[str, Callable[[Lines, Columns], Iterator[Row]]] = {
    ".txt": _plain,
    ".jsonl": _json_lines,
    ".csv": partial(_separated, usual=","),
    ".tsv": partial(_separated, usual="\t"),
}
