"""Tables of numbers give what the same rows give as arrays."""

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from calibrant.errors import CalibrantError
from calibrant_workers.pipeline.samples import evaluation_samples
from calibrant_workers.shards.errors import DamageError
from calibrant_workers.shards.values import cell_numbers
from tests.support.messages import lacks
from tests.support.models import parse_model
from tests.support.pipeline import InProcessJob

ROWS = [[1.5, -2, 0], [0.25, 1e3, 1]]
ONE = "g (float[N,3] x) => (float[N,3] y) { y = Identity(x) }"
SINGLE = ONE.replace("3", "1")
BY_NAME = """g (float[N,1] a, float[N,1] b, int64[N] c) => (float[N,1] y, int64[N] z) {
    y = Add(a, b)  z = Neg(c) }"""


def fed(tmp_path, content, graph=ONE, suffix=".csv", **spec):
    path = tmp_path / f"rows{suffix}"
    if suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table(content), path)
    else:
        path.write_text(content)
    job = InProcessJob(tmp_path, model=parse_model(graph), data=path, precision="fp32", **spec)
    (batch,) = evaluation_samples(job.task(), job.run(until="gate"))
    return np.hstack([each.reshape(len(each), -1) for each in batch.inputs.values()]).tolist()


@pytest.mark.parametrize(
    ("content", "spec"),
    [
        ("1.5,-2,0\n.25,1e3,1\n", {}),
        ("a,b,c\n1.5,-2,False\n0.25,1000,True\n", {}),
        (",0,1,2\n0,1.5,-2,0\n1,0.25,1000,1\n", {}),
        ("Readings\n\nid,a,b,c,label\n7,1.5,-2,0,0\n8,0.25,1000,1,1\n", {}),
        ("1,5;-2;0\r\n0,250;1000,000;1\r\n", {}),
        ("a;b;c\n1,500;-2;0\n0,25;1000;1\n", {}),
        ("a\tb\tc\n1,5\t-2\t0\n0,25\t1000\t1\n", {"suffix": ".tsv"}),
        ("0,1.5,-2,0\n1,0.25,1000,1\n", {"label_key": "1"}),
        ("c,name,a,b\n0,x,1.5,-2\n1,y,0.25,1000\n", {"preprocess": {"column": ["a", "b", "c"]}}),
        ("a,b,c\n1.5,-2,0\n1,,3\n0.25,1000,1\n", {"max_bad_share": 0.5}),
        ("1.5,-2,0\n0.25,1000,1\n", {"graph": "g (float[N,T,1] x) => (float[N,T,1] y) { y = Identity(x) }"}),
        (
            "c,a,b\n0,1.5,-2\n1,0.25,1000\n",
            {"graph": BY_NAME},
        ),
        ({"a": [1.5, 0.25], "b": [-2, 1000], "c": [False, True]}, {"suffix": ".parquet"}),
        ({"name": ["x", "y"], "v": ROWS}, {"suffix": ".parquet", "preprocess": {"column": "v"}}),
    ],
)
def test_every_way_of_saving_gives_the_same_inputs(tmp_path, content, spec):
    assert fed(tmp_path, content, **spec) == ROWS


@pytest.mark.parametrize(
    ("content", "facts"),
    [
        ("a,b,c,target\n1,2,3,0\n", ["3 numbers", '"target"', "label_key"]),
        ("a,b,label\n1,2,0\n3,4,1\n", ["3 numbers", '"b"']),
        ('a,b,c\n"1,234",2,3\n', ['"1,234"', "ambiguous"]),
        ("a,b,c\n1,high,3\n", ["line 2", '"high"']),
        ("a,b,c,label\n1,2,3,2\n1,2,4,7\n", ["line 3 of ", "rows.csv does", "class 7"]),
    ],
)
def test_a_table_that_does_not_fit_is_refused_in_its_own_terms(tmp_path, content, facts):
    with pytest.raises(CalibrantError) as raised:
        fed(tmp_path, content)
    assert not lacks(raised.value.message, *facts)


@pytest.mark.parametrize(
    ("content", "spec"),
    [
        ("x\n1,5\n3,5\n", {}),
        ("id,x,label\n7,1.5,0\n8,3.5,0\n", {}),
        ("Readings\nid,x\n7,1.5\n8,3.5\n", {}),
        ("x,y\n1.5,2\n3.5,4\n", {"preprocess": {"column": "x"}}),
        ("x, in m\n1,5\n3,5\n", {"preprocess": {"column": "x, in m"}}),
    ],
)
def test_a_model_of_one_number_gets_its_column(tmp_path, content, spec):
    assert fed(tmp_path, content, SINGLE, **spec) == [[1.5], [3.5]]


@pytest.mark.parametrize(
    "content",
    [
        "x,y\n1,2\n3,4\n",  # And not 1.2 and 3.4.
        "x,y\nfirst,2\nsecond,4\n",
        "x;y\n1,5;2\n3,5;4\n",
        "x\ty\n1.5\t2\n",
        "Readings\nx,y,label\n1.5,2,0\n3,4,1\n",
    ],
)
def test_a_spare_column_beside_one_number_is_named(tmp_path, content):
    with pytest.raises(CalibrantError) as raised:
        fed(tmp_path, content, SINGLE)
    assert raised.value.code == "data_mismatch"
    assert not lacks(raised.value.message, "one number", '"x"', '"y"', "preprocess.column")


@pytest.mark.parametrize(
    "cell", ["-1,200.5", "-1.200,5", "-1 200,5", "-1\u202f200,50", "-1'200.5", "\N{MINUS SIGN}1200.5"]
)
def test_a_number_is_read_as_a_spreadsheet_shows_it(cell):
    assert cell_numbers(cell).tolist() == [-1200.5]


@pytest.mark.parametrize("cell", ["1.200.000", "1,200,5", "12 34"])
def test_digits_in_groups_that_may_mean_something_else_are_no_number(cell):
    with pytest.raises(DamageError):
        cell_numbers(cell)
