"""With no profile, an engine takes texts up to the model's limit, and only shapes that run."""

import numpy as np
import pytest

from calibrant.errors import CalibrantError
from calibrant_workers.graph import default_spans
from calibrant_workers.graph.profiles import resolve_profiles
from tests.support.models import normal, parse_model
from tests.support.pipeline import InProcessJob, calibrate, run_job, write_shards

WEIGHTS = {"w": normal(16, 16), "words": normal(9, 16), "zero": [0], "one": 1, "nought": 0}
LENGTH = "s = Shape<start=1, end=2>(ids)"
POSITIONS = {
    "sliced": f"{LENGTH}  p = Slice(places, zero, s, zero)",
    "counted": f"{LENGTH}  n = Squeeze(s)  r = Range(nought, n, one)  p = Gather(places, r)",
    "after padding": """b = Equal(ids, one)  n = Not(b)  m = Cast<to=7>(n)  c = CumSum(m, one)
        k = Mul(c, m)  r = Add(k, one)  p = Gather(places, r)""",
    "given": "p = Gather(places, position_ids)",
    "none": "p = Relu(e)",
}


def text_model(positions, rows):
    given = ", int64[N,T] position_ids" * (positions == "given")
    graph = f"""g (int64[N,T] ids{given}) => (float[N,T,16] y) {{
        e = Gather(words, ids)  {POSITIONS[positions]}  a = Add(e, p)  y = MatMul(a, w) }}"""
    return parse_model(graph, places=normal(rows, 16), **WEIGHTS)


def texts(length=6):
    ids = np.arange(4 * length).reshape(4, length) % 7 + 2
    return {"ids": ids, "position_ids": np.tile(np.arange(length) + 2, (4, 1))}


def default_range(tmp_path, model, *shards, **spec):
    """The first input's min, opt and max, and the warnings about them."""
    data = write_shards(tmp_path / "data", *shards)
    job = InProcessJob(tmp_path, model=model, data=data, method="max", targets=["rtx3080"], **spec)
    state = job.run(until="gate")
    (profile,) = resolve_profiles(state.plan.profiles, state.plan.inputs, state.spans)
    bounds = next(iter(profile.values()))
    return [bounds.min, bounds.opt, bounds.max], [w for w in state.warnings if w.code == "default_profile"]


@pytest.mark.parametrize(
    ("positions", "rows", "limit"),
    [
        ("sliced", 77, 77),
        ("counted", 1024, 1024),
        ("after padding", 514, 512),
        ("given", 130, 128),
        ("none", 1, 512),
    ],
)
def test_texts_reach_the_models_limit(tmp_path, positions, rows, limit):
    found = default_range(tmp_path, text_model(positions, rows), texts())
    assert found == ([[1, 1], [4, 6], [4, limit]], [])


def test_a_limit_further_into_the_model_is_found_too(tmp_path):
    graph = f"""g (int64[N,T] ids) => (float[N,T,16] y) {{
        e = Gather(words, ids)  h = MatMul(e, w)  {POSITIONS["sliced"]}  y = Add(h, p) }}"""
    model = parse_model(graph, places=normal(40, 16), **WEIGHTS)
    assert default_range(tmp_path, model, texts())[0][2] == [4, 40]


def test_a_long_limit_leaves_room_for_the_batch(tmp_path):
    ends, warnings = default_range(tmp_path, text_model("counted", 8192), texts(), batch_size=32)
    assert (ends[2], len(warnings)) == ([32, 2048], 1)


def test_a_wide_output_leaves_room_too(tmp_path, monkeypatch):
    monkeypatch.setattr(default_spans, "MOST_VALUES", 4 * 100 * 16)
    assert default_range(tmp_path, text_model("counted", 512), texts())[0][2] == [4, 100]


def test_an_engine_takes_long_texts_and_so_does_a_later_jobs(tmp_path):
    first, _ = calibrate(tmp_path, text_model("sliced", 64), texts(), targets=["rtx3080"])
    second, _ = run_job(tmp_path, model=f"job://{first.job}", targets=["t4"])
    for manifest in (first, second):
        assert manifest.engines[0].details["profiles"] == [
            {"ids": {"min": [1, 1], "opt": [4, 6], "max": [4, 64]}}
        ]


@pytest.mark.parametrize(
    ("nodes", "batch", "expected"),
    [
        ("a = Reshape(x, traced)", 4, (4, 4)),
        ("a = Reshape(x, traced)", 2, (2, 2)),
        ("a = Reshape(x, traced)", 1, (1, 1)),
        ("a = Add(x, tiled)", 4, (4, 4)),
        ("p = Reshape(x, pairs)  s = Shape(x)  a = Reshape(p, s)", 4, (4, 4)),
        ("q = Squeeze(x)  a = Transpose<perm=[0,1,2]>(q)", 4, (2, 4)),
        ("a = Relu(x)", 4, (1, 4)),
    ],
)
def test_only_batches_that_run_are_offered(tmp_path, nodes, batch, expected):
    graph = f"g (float[N,3,16] x) => (float[?,3,16] y) {{ {nodes}  y = MatMul(a, w) }}"
    model = parse_model(graph, traced=[batch, 3, 16], tiled=normal(batch, 3, 16), pairs=[-1, 96], **WEIGHTS)
    ends, warnings = default_range(tmp_path, model, {"x": normal(batch, 3, 16)})
    assert ((ends[0][0], ends[2][0]), bool(warnings)) == (expected, expected != (1, batch))


@pytest.mark.parametrize("nodes", ["a = Reshape(x, traced)", "p = Slice(rows, zero, s)  a = Add(x, p)"])
def test_a_batch_larger_than_any_that_ran_is_tried(tmp_path, nodes):
    graph = f"""g (float[N,32768,16] x) => (float[?,32768,16] y) {{
        s = Shape<end=1>(x)  {nodes}  y = MatMul(a, w) }}"""
    model = parse_model(graph, traced=[1, 32768, 16], rows=normal(3, 1, 16), **WEIGHTS)
    assert default_range(tmp_path, model, {"x": normal(5, 32768, 16)})[0][2][0] == 1


def test_shapes_that_make_no_range_are_refused_where_an_engine_needs_one(tmp_path):
    graph = "g (float[N,H,W,16] x) => (float[N,72,16] y) { a = Reshape(x, area)  y = MatMul(a, w) }"
    model = parse_model(graph, area=[0, 72, 16], **WEIGHTS)
    shards = {"x": normal(2, 6, 12, 16)}, {"x": normal(2, 12, 6, 16)}
    assert calibrate(tmp_path, model, *shards)[0].provenance["spans"] == {}
    with pytest.raises(CalibrantError, match="x:1x6x6x16") as raised:
        default_range(tmp_path, model, *shards)
    assert raised.value.code == "invalid_profile"
