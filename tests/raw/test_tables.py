"""Tables as people save them."""

import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from calibrant_workers.shards.errors import DamageError, MisfitError
from calibrant_workers.shards.tables import Columns, read_rows

ROWS = [('a "fine", café film', "1"), ("dull; long", "0")]


def read(tmp_path, suffix, content, *named, label=None, encoding=None):
    (path := tmp_path / "table").write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_rows(path, f"table{suffix}", Columns(named, ("text",), label), encoding))


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        (".csv", 'text,label\n"a ""fine"", café film",1\ndull; long,0\n'),
        (
            ".CSV",
            '\ufeffsep=;\r\nFilms;\r\n;\r\nLabel; Text \r\n1;"a ""fine"", café film"\r\n0;"dull; long";;\r\n',
        ),
        (".csv", 'text,label\r"a ""fine"", café film",1\rtext,label\rdull; long,0'),
        (".tsv", 'text,label\n"a ""fine"", café film",1\ndull; long,0\n'),
        (".tsv", 'text\tlabel\na "fine", café film\t1\ndull; long\t0\n'),
        (".tsv", 'text\tlabel\r\n"a ""fine"", café film"\t1\r\n\r\ndull; long\t0\r\n'.encode("utf-16")),
        (".txt", 'text\tlabel\r\n"a ""fine"", café film"\t1\r\ndull; long\t0\r\n'.encode("utf-16")),
        (
            ".jsonl",
            '{"text": "a \\"fine\\", café film", "label": "1"}\n\n{"label": "0", "text": "dull; long"}',
        ),
    ],
)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, suffix, content):
    assert [(*row.cells, row.label) for row in read(tmp_path, suffix, content)] == ROWS


def test_only_the_column_that_is_missing_is_named_so(tmp_path):
    with pytest.raises(MisfitError, match='lacks the column "passage", and'):
        read(tmp_path, ".csv", "query,text\na,b\n", "query", "passage")


def test_a_last_row_of_totals_is_no_sample(tmp_path):
    rows = read(tmp_path, ".csv", "id,text,label\n,total,1\n2,good,1\n,Total:,2\n,,\n")
    assert [row.fault or row.cells for row in rows] == [("total",), ("good",), "it holds the totals"]


def test_a_quotation_mark_that_is_only_text_swallows_no_row(tmp_path):
    rows = read(tmp_path, ".tsv", 'text\tlabel\n"so\t1\ngood"\t0\n')
    assert [row.cells for row in rows] == [('"so',), ('good"',)]


def test_numbers_count_the_columns_of_a_table_with_no_header(tmp_path):
    rows = read(tmp_path, ".tsv", "1\tone\tuno\n0\ttwo\tdos\n", "2", "3", label="1")
    assert [(row.cells, row.label) for row in rows] == [(("one", "uno"), "1"), (("two", "dos"), "0")]


def test_excels_unicode_text_is_a_table(tmp_path):
    content = 'id\treview\r\n7\t"good, ""very"""\r\n8\t"two\nlines"\r\n'.encode("utf-16")
    rows = read(tmp_path, ".txt", content, "review")
    assert [row.cells for row in rows] == [('good, "very"',), ("two\nlines",)]
    with pytest.raises(MisfitError, match=r'"id", "review".*preprocess.column'):
        read(tmp_path, ".txt", content)


@pytest.mark.parametrize(
    ("suffix", "content", "column", "texts"),
    [
        (".csv", "good film;0,5\ndull;1,25\n", "1", ["good film", "dull"]),
        (".csv", "0,5;1,5;good film\n1,25;2;dull\n", "3", ["good film", "dull"]),
        (".csv", "0,5;good, long, fine\n1,25;dull\n", "2", ["good, long, fine", "dull"]),
        (".csv", '0,5;"good; long"\n1,25;dull\n', "2", ["good; long", "dull"]),
        (".csv", "good; long,1\ndull,0\n", "1", ["good; long", "dull"]),
        (".csv", "room 101,1\ncatch 22,0\n", "1", ["room 101", "catch 22"]),
        (".csv", "good, long\t1\ndull, short\t0\n", "1", ["good, long", "dull, short"]),
        (".csv", "well, no\ngood\ndull\n", "1", ["well, no", "good", "dull"]),
        (".tsv", "good, long\ndull, short\n", "1", ["good, long", "dull, short"]),
        (".txt", "1\tgood, long\n0\tdull\n", "2", ["good, long", "dull"]),
        (".csv", 'text\nwell, no\n"two\nlines"\n', "text", ["well, no", "two\nlines"]),
        (".tsv", 'text\n"so\ngood\ndull\n', "text", ['"so', "good", "dull"]),
        (".tsv", 'text\r\n"two\nlines"\r\ndull\r\n', "text", ["two\nlines", "dull"]),
    ],
)
def test_texts_are_parted_only_at_the_delimiter(tmp_path, suffix, content, column, texts):
    assert [row.cells for row in read(tmp_path, suffix, content, column)] == [(each,) for each in texts]


@pytest.mark.parametrize(
    ("suffix", "content", "column", "facts"),
    [
        (".tsv", 'text\n"so\ngood\ndull\nlong"\nfine\n', "text", "line 2 .*quotation"),
        (".tsv", 'fine\r\n"so\r\nlong"\r\n', "1", "line 2 .*quotation"),
        (".csv", "good, long;1\ndull, short;0\n", "1", "',' or ';'"),
        (".csv", "well, no\nyes, yes, yes\ngood, long\n", "1", "number of ','"),
        (".txt", "good\ndull\n", "review", 'column "review"'),
    ],
)
def test_rows_that_can_be_read_in_two_ways_are_refused(tmp_path, suffix, content, column, facts):
    with pytest.raises(MisfitError, match=facts):
        read(tmp_path, suffix, content, column)


def test_only_a_line_break_ends_a_line(tmp_path):
    rows = read(tmp_path, ".txt", "one\u2028two\r\n\r\nthree\x0cfour")
    assert [(row.place, *row.cells) for row in rows] == [
        ("line 1", "one\u2028two"),
        ("line 3", "three\x0cfour"),
    ]


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        (".csv", 'text,label\n"two\nlines",1\nwell, no,0\n'),
        (".jsonl", '{"text": "a"}\n\n\n{"text": \n'),
        (".jsonl", '{"text": "a"}\n\n\n{"other": "b"}\n'),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, suffix, content):
    assert [row.place for row in read(tmp_path, suffix, content) if row.fault] == ["line 4"]


@pytest.mark.parametrize(
    ("content", "facts"),
    [
        ("text\nfine\ncafé\n".encode("cp1252"), "line 3 .*UTF-8.*preprocess.encoding"),
        (("text\n" + "fine\n" * 9000 + "café\n").encode("cp1252"), "line 9002 "),
        ('text,label\nfine,1\n"open,0\nnext,1\n', "line 3 .*quotation"),
        ("review,stars\nfine,5\n", '"review", "stars".*preprocess.column'),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(tmp_path, content, facts):
    with pytest.raises(MisfitError, match=facts):
        read(tmp_path, ".csv", content)


def test_parquet_gives_its_rows_unless_it_is_cut_short(tmp_path):
    table = pyarrow.table({"id": [7, 8], "label": [1, 0], "text": [text for text, _ in ROWS]})
    pyarrow.parquet.write_table(table, path := tmp_path / "whole")
    assert [(*row.cells, str(row.label)) for row in read(tmp_path, ".parquet", path.read_bytes())] == ROWS
    with pytest.raises(DamageError):
        read(tmp_path, ".parquet", path.read_bytes()[:-20])


@pytest.mark.parametrize(("encoding", "text"), [("cp1252", "café €5"), ("shift_jis", "良い映画")])
def test_another_encoding_is_read_once_it_is_named(tmp_path, encoding, text):
    rows = read(tmp_path, ".csv", f"text;label\r\n{text};1\r\n".encode(encoding), encoding=encoding)
    assert [(*row.cells, row.label) for row in rows] == [(text, "1")]


@pytest.mark.parametrize(("suffix", "delimiter"), [(".csv", ","), (".tsv", "\t")])
def test_a_cell_may_be_long(tmp_path, suffix, delimiter):
    long = "word " * 50_000 + "end"
    rows = read(tmp_path, suffix, f'page{delimiter}text\n"{long}"{delimiter}{long}\n')
    assert [row.cells for row in rows] == [(long,)]


@pytest.mark.parametrize(
    ("suffix", "header", "line"),
    [
        (".csv", "text,page\n", "good,%s\n"),
        (".tsv", "", "good\t%s\n"),
        (".jsonl", "", '{"text": "good", "page": "%s"}\n'),
    ],
)
def test_a_table_is_never_held(tmp_path, suffix, header, line):
    (path := tmp_path / "table").write_text(header + line % ("x" * 4000) * 4000)
    tracemalloc.start()
    try:
        rows = read_rows(path, f"table{suffix}", Columns(["1"] * (suffix == ".tsv"), ("text",), None))
        assert sum(row.cells == ("good",) for row in rows) == 4000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 8
    finally:
        tracemalloc.stop()
