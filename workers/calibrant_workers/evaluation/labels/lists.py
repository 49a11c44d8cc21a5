"""Transcripts or class numbers in one file: after each sample's name, or in the order of the samples."""

import io
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from calibrant.sources.reader import SourceFile
from calibrant_workers.arrays import Array
from calibrant_workers.evaluation.labels.files import ByName, as_text, unreadable
from calibrant_workers.evaluation.metrics.base import LabelError
from calibrant_workers.shards.batch import Origin
from calibrant_workers.shards.errors import DamageError, MisfitError
from calibrant_workers.shards.formats import npy
from calibrant_workers.shards.tables import DELIMITERS, records


class NamedList:
    def __init__(self, by_name: ByName[str]) -> None:
        self.by_name = by_name

    def find(self, shard: SourceFile, origin: Origin) -> Array:
        return np.array(self.by_name.find(origin.name))


class OrderedList:
    def __init__(self, rows: Sequence[Any] | Array, starts: dict[str, int]) -> None:
        """`starts` has the position of each shard's first sample, by URI."""
        self.rows, self._starts = rows, starts

    def find(self, shard: SourceFile, origin: Origin) -> Array:
        position = self._starts.get(shard.uri, 0) + origin.index
        if position >= len(self.rows):
            raise LabelError(f"the list ends after {len(self.rows):,} labels")
        return np.asarray(self.rows[position])


def read_list(
    content: bytes, file: SourceFile, example: str, starts: dict[str, int], encoding: str | None
) -> NamedList | OrderedList:
    """`example` is one sample's name, which shows whether the lines begin with names."""
    if content.startswith(npy.MAGIC):
        try:
            return OrderedList(np.atleast_1d(npy.from_bytes(content).read()), starts)
        except DamageError as error:
            raise unreadable(file, str(error)) from None
    text = as_text(content, file, encoding)
    lines = text.rstrip("\n").split("\n")
    if file.name.lower().endswith(".csv"):
        return _two_columns(_table_with(example, text, file), file)
    if "\t" in re.sub(r"(?m)^\t+|\t+$", "", text):
        return _two_columns([[*line.lstrip().split("\t"), ""] for line in lines if line.strip()], file)
    pairs = [[*re.split(r"\s*[,;|]\s*|\s+", line.lstrip(), maxsplit=1), ""] for line in lines if line.strip()]
    named = ByName(((pair[0], pair[1]) for pair in pairs), file.name)
    has_names = example in named and any(pair[1] for pair in pairs)
    return NamedList(named) if has_names else OrderedList(lines, starts)


def _table_with(example: str, text: str, file: SourceFile) -> list[list[str]]:
    """By the delimiter that shows that name in the first column."""
    fault = f'it needs two columns: a file\'s name, such as "{example or "0001.png"}", and its label'
    for delimiter in DELIMITERS:
        try:
            table = [cells for _, cells in records(io.StringIO(text), delimiter) if cells[1:]]
        except MisfitError as error:
            fault = str(error) if delimiter in text else fault
        else:
            if example in ByName(((row[0], row) for row in table), file.name):
                return table
    raise unreadable(file, fault)


def _two_columns(table: list[list[str]], file: SourceFile) -> NamedList:
    if any(cell.strip() for row in table for cell in row[2:]):
        raise unreadable(file, "it has more than two columns; keep only each file's name and its label")
    return NamedList(ByName(((row[0], row[1]) for row in table), file.name))
