"""One gate on every path: a limit that the user set is met, or the job fails."""

import json
import sys

import numpy as np
import pytest

from calibrant.errors import CalibrantError
from calibrant.spec.quality import Quality
from calibrant_workers.search import optimize
from tests.support.messages import lacks
from tests.support.models import normal, parse_model, run_model, sqnr_db
from tests.support.pipeline import InProcessJob, calibrate, refusal, run_job, write_shards
from tests.support.quantizing import Inspected
from tests.support.scoring import run_in_numpy


def codes(manifest):
    return [warning.code for warning in manifest.warnings]


def linear(width=32, name="y"):
    graph = f"g (float[N,32] x) => (float[N,{width}] {name}) {{ {name} = MatMul(x, w) }}"
    return parse_model(graph, w=normal(32, width))


def vectors(count=2):
    return [{"x": normal(32, 32, seed=seed)} for seed in range(count)]


JOINS = {
    "plain": "y = Concat<axis=1>(boxes, scores)",
    "transposed": "j = Concat<axis=1>(boxes, scores)  y = Transpose(j)",
    "scaled": "j = Concat<axis=1>(boxes, scores)  k = Mul(j, two)  y = Clip(k, , pixels)",
    "padded": "j = Concat<axis=1>(boxes, scores)  y = Pad(j, after, two)",
    "split": "j = Concat<axis=1>(boxes, boxes, scores)  rest, y = Split<axis=1>(j, sizes)",
    "assigned": "j = Pad(boxes, after)  y = ScatterElements<axis=1>(j, places, scores)",
    "nested": "j = Concat<axis=1>(boxes, scores)  k = Identity(j)  y = Concat<axis=-1>(k, boxes)",
}


@pytest.mark.parametrize("join", JOINS)
def test_the_quiet_part_of_a_joined_output_is_scored_alone(tmp_path, join):
    graph = f"""g (float[N,32] x) => (float[A,B] y) {{
        b = MatMul(x, w1)  boxes = Mul(b, pixels)  l = Mul(x, loud)  c = MatMul(l, w2)  scores = Sigmoid(c)
        {JOINS[join]} }}"""
    loud, w2, x = np.float32([3000] + [1] * 31), normal(32, 16, seed=1), normal(64, 32)
    w2[0] = 0
    constants = {"two": np.float32(2), "after": np.int64([0, 0, 0, 16]), "sizes": np.int64([16, 32])}
    constants["places"] = np.tile(np.arange(16, 32), (64, 1))
    model = parse_model(graph, w1=normal(32, 16), w2=w2, pixels=np.float32(640), loud=loud, **constants)
    manifest, out = calibrate(tmp_path, model, {"x": x}, quality={"min_sqnr_db": 0})
    both = run_model(model, x=x)[0], run_in_numpy(out / "model.int8-fp16.onnx", x=x)[0]
    scores = [(each.T if join == "transposed" else each)[:, 16:32] for each in both]
    assert sqnr_db(*both) > 30
    assert manifest.quality.sqnr_db == manifest.quality.outputs["y"].parts["scores"]
    assert manifest.quality.sqnr_db == pytest.approx(sqnr_db(*scores), abs=0.1)

    failed, _ = calibrate(tmp_path, model, {"x": x}, quality={"min_quantized_share": 1})
    assert (failed.error.code, lacks(failed.error.message, '"scores"')) == ("quality_gate", [])


@pytest.mark.parametrize("quality", [{}, {"min_sqnr_db": 5}])
def test_detections_that_vanish_fail_the_gate(tmp_path, quality):
    graph = """g (float[N,32] x) => (int64[2,K] y) {
        a = MatMul(x, w)  found = Greater(a, one)  y = NonZero(found) }"""
    model = parse_model(graph, w=np.diag(np.float32([0] + [1] * 31)), one=np.float32(1))
    x = np.where(np.arange(32) == 0, np.float32(1e4), normal(32, 32))
    manifest, _ = calibrate(tmp_path, model, {"x": x}, quality=quality)
    assert (manifest.error.code, manifest.quality.sqnr_db < 0) == ("quality_gate", True)


def test_a_list_that_vanishes_is_not_excused_by_another_output(tmp_path):
    graph = """g (float[N,32] x) => (float[N,32] other, int64[2,K] y) {
        other = Neg(x)  a = MatMul(x, w)  found = Greater(a, one)  y = NonZero(found) }"""
    model = parse_model(graph, w=np.diag(np.float32([0] + [1] * 31)), one=np.float32(1))
    x = np.where(np.arange(32) == 0, np.float32(1e4), normal(32, 32))
    assert calibrate(tmp_path, model, {"x": x})[0].error.code == "quality_gate"


SELECTING = {
    "TopK": "top, i = TopK<axis=1>(scores, k)  e = Expand(i, wide)  y = GatherElements<axis=1>(boxes, e)",
    "NMS": """t = Transpose<perm=[0,2,1]>(scores)  kept = NonMaxSuppression(boxes, t, k, one)
        i = Gather<axis=1>(kept, two)  y = Gather<axis=1>(boxes, i)""",
}


@pytest.mark.parametrize("selection", SELECTING)
def test_detections_that_change_places_are_matched(tmp_path, selection):
    graph = f"""g (float[1,64,32] x) => (float[1,64,4] y) {{
        h = MatMul(x, w)  boxes, scores, rest = Split<axis=2>(h, sizes)  {SELECTING[selection]} }}"""
    constants = {
        "k": np.int64([64]),
        "wide": np.int64([1, 64, 4]),
        "one": np.float32([1]),
        "two": np.int64(2),
    }
    model, x = (
        parse_model(graph, w=normal(32, 32), sizes=np.int64([4, 1, 27]), **constants),
        normal(8, 64, 32),
    )
    manifest, out = calibrate(tmp_path, model, {"x": x})
    by_position = [
        [run_model(each, x=row[None])[0] for row in x] for each in (model, out / "model.int8.onnx")
    ]
    assert (sqnr_db(*by_position) < 10, manifest.quality.sqnr_db > 35) == (True, True)


@pytest.mark.parametrize(
    "quality",
    [
        {"min_sqnr_db": 10},
        {"min_agreement": 1},
        {"outputs": {"y": {"min_sqnr_db": 1}}},
        {"metrics": {"type": "embedding", "min": 1}},
    ],
)
def test_a_limit_with_nothing_to_measure_on_is_refused_at_planning(tmp_path, quality):
    error = refusal(tmp_path, model=linear(), precision="fp16", quality=quality)
    assert (error.code, "eval_data" in error.message) == ("gate_uncheckable", True)


@pytest.mark.parametrize("quality", [{}, Quality().model_dump(), {"metrics": ["embedding"]}])
def test_a_job_that_sets_no_limit_may_stay_unmeasured(tmp_path, quality):
    manifest, _ = run_job(tmp_path, model=linear(), precision="fp16", quality=quality)
    assert (manifest.state, codes(manifest)) == ("succeeded", ["quality_unmeasured"])


@pytest.mark.parametrize(
    ("quality", "code", "fact"),
    [
        ({"min_accuracy": 50}, "gate_uncheckable", "label"),
        ({"metrics": ["ctc"]}, "metric_mismatch", "[32, 32]"),
        ({"metrics": ["detection"]}, "metric_mismatch", "format"),
        ({"metrics": ["clasification"]}, "unknown_metric", '"classification"'),
        ({"metrics": {"type": "embedding", "output": "z"}}, "invalid_spec", '"y"'),
        ({"metrics": {"type": "classification", "against": "labels"}}, "label_mismatch", '"labels"'),
    ],
)
def test_planning_refuses_a_gate_that_does_not_fit(tmp_path, quality, code, fact):
    error = refusal(
        tmp_path, model=linear(), data=write_shards(tmp_path / "data", *vectors()), quality=quality
    )
    assert (error.code, fact in error.message) == (code, True)


def test_labels_that_the_float_model_misses_cannot_pass_a_drop(tmp_path):
    shard = vectors(1)[0]
    shard["labels"] = (run_model(linear(), **shard)[0].argmax(1) + 1) % 32
    with pytest.raises(CalibrantError) as raised:
        calibrate(tmp_path, linear(), shard, quality={"metrics": {"type": "classification", "max_drop": 1}})
    assert raised.value.code == "gate_uncheckable"
    assert "labels_suspect" in codes(
        calibrate(tmp_path, linear(), shard, quality={"metrics": "classification", "min_sqnr_db": 20})[0]
    )


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    root, shard = tmp_path_factory.mktemp("earlier"), vectors(1)[0]
    shard["labels"] = run_model(linear(), **shard)[0].argmax(1) * (np.arange(32) >= 8)
    manifest, _ = calibrate(root, linear(), shard, quality={"metrics": ["classification", "embedding"]})
    return root, manifest


@pytest.mark.parametrize(
    ("quality", "code"),
    [
        ({}, None),
        ({"outputs": {"y": {"min_sqnr_db": 20}}, "metrics": {"type": "embedding", "min": 99}}, None),
        ({"outputs": {"y": {"min_sqnr_db": 90}}}, "quality_gate"),
        ({"outputs": {"y": {"min_accuracy": 90}}}, "quality_gate"),
        ({"min_accuracy": 90}, "quality_gate"),
        ({"metrics": {"type": "classification", "min": 90}}, "quality_gate"),
        ({"outputs": {"z": {"min_sqnr_db": 1}}}, "gate_uncheckable"),
        ({"metrics": {"type": "ctc", "max_drop": 1}}, "gate_uncheckable"),
        ({"metrics": {"type": "classification", "min": 1, "label_key": "other"}}, "gate_uncheckable"),
    ],
)
def test_an_earlier_jobs_model_meets_the_new_jobs_gate(earlier, quality, code):
    root, manifest = earlier
    spec = {"model": f"job://{manifest.job}", "quality": quality}
    if code:
        assert refusal(root, **spec).code == code
    else:
        assert run_job(root, **spec)[0].quality == manifest.quality


def test_an_earlier_job_that_was_not_measured_meets_no_limit(tmp_path):
    model = f"job://{run_job(tmp_path, model=linear(), precision='fp16')[0].job}"
    assert (
        refusal(tmp_path, model=model, precision="fp16", quality={"min_sqnr_db": 1}).code
        == "gate_uncheckable"
    )


def test_a_models_own_qdq_meets_the_gate_too(tmp_path, earlier):
    root, manifest = earlier
    model, shard = (
        root / "store/jobs" / manifest.job / "model.int8.onnx",
        vectors(1)[0] | {"labels": [0] * 32},
    )
    assert calibrate(tmp_path, model, shard, quality={"min_accuracy": 90})[0].error.code == "quality_gate"
    assert refusal(tmp_path, model=model, quality={"min_sqnr_db": 20}).code == "gate_uncheckable"


def test_nothing_of_a_failed_precision_is_exported(tmp_path):
    spec = {"targets": [{"gpu": "rtx3080", "precision": "fp16"}], "exports": ["trt-cache", "ort-table"]}
    both = spec | {"targets": [*spec["targets"], "rtx3080"]}
    manifest, _ = calibrate(tmp_path, linear(), *vectors(), quality={"min_sqnr_db": 55}, **both)
    again, _ = run_job(tmp_path, model=f"job://{manifest.job}", **spec, precision="fp16")
    assert (manifest.state, again.state) == ("partial", "succeeded")
    for each in (manifest, again):
        assert [file.path for file in each.files if "calibration" in file.path or "int8" in file.path] == []
        assert "export_skipped" in codes(each)


@pytest.mark.parametrize(
    ("width", "name", "is_embedding"),
    [(384, "y", True), (20, "pooled", True), (1000, "y", False), (128, "logits", False)],
)
def test_an_embedding_is_scored_by_its_cosine_and_not_by_top_1(tmp_path, width, name, is_embedding):
    quality = calibrate(tmp_path, linear(width, name), *vectors())[0].quality
    assert (quality.agreement is None) == is_embedding
    assert [(each.type, each.value > 99.9) for each in quality.metrics] == [
        ("embedding", True)
    ] * is_embedding


@pytest.mark.parametrize("samples", [1, 5, 40])
def test_exactly_as_many_samples_are_evaluated_as_were_asked_for(tmp_path, samples):
    assert (
        calibrate(tmp_path, linear(), *vectors(), quality={"samples": samples})[0].quality.samples == samples
    )


@pytest.mark.parametrize("shards", [1, 4])
def test_samples_are_drawn_from_all_of_the_evaluation_data(tmp_path, shards):
    x = normal(2400, 32) * np.where(np.arange(2400) < 600, 1, 4).astype("f")[:, None]
    held_out = write_shards(tmp_path / "eval", *({"x": each} for each in np.split(x, shards)))
    manifest, out = calibrate(tmp_path, linear(), *vectors(), eval_data=held_out, quality={"min_sqnr_db": 0})
    whole = sqnr_db(run_model(linear(), x=x)[0], run_model(out / "model.int8.onnx", x=x)[0])
    assert (manifest.quality.samples, manifest.quality.sqnr_db) == (512, pytest.approx(whole, abs=0.5))


@pytest.mark.parametrize(("shards", "samples"), [(1, 65), (4, 130)])
def test_uneven_batches_leave_enough_samples_for_the_figures(tmp_path, monkeypatch, shards, samples):
    monkeypatch.setattr(optimize, "STEPS", [optimize.range_methods])  # So that the samples have a choice.
    data = [{"x": normal(65, 32, seed=seed)} for seed in range(shards)]
    quality = calibrate(tmp_path, linear(), *data, method="auto")[0].quality
    assert (quality.samples, quality.chosen_on_same_samples) == (samples, shards == 1)


def two_heads():
    """Each head has a layer that one huge value a row ruins. The worse one is not in the classifier."""
    graph = """g (float[N,32] x) => (float[N,32] other, float[N,32] y) {
        a = MatMul(x, w0)  b = MatMul(a, w1)  c = MatMul(b, w2)  top = Hardmax(x)
        far = Mul(top, huge)  o = Add(c, far)  worse = MatMul(o, same)  other = Clip(worse, low, high)
        near = Mul(top, large)  p = Add(c, near)  fragile = MatMul(p, same)
        q = Sub(fragile, near)  y = MatMul(q, w3) }"""
    turns = {f"w{n}": np.linalg.qr(normal(32, 32, seed=n))[0] for n in range(4)}
    sizes = {"huge": 200, "large": 127, "low": -3, "high": 3}
    return parse_model(
        graph, same=np.eye(32, dtype="f"), **turns, **{k: np.float32(v) for k, v in sizes.items()}
    )


def test_recovery_works_toward_the_gated_metric_and_reports_on_other_samples(tmp_path):
    quality = {"min_sqnr_db": 0, "metrics": {"type": "classification", "output": "y", "max_drop": 12}}
    manifest, out = calibrate(tmp_path, two_heads(), *vectors(12), quality=quality)
    graph, report = Inspected(out / "model.int8-fp16.onnx"), manifest.quality
    assert [node.name for node in graph.of_type("MatMul") if not any(graph.reads_quantized(node.name))] == [
        "fragile_node"
    ]
    assert (report.samples, report.chosen_on_same_samples, report.metrics[0].value >= 88) == (
        192,
        False,
        True,
    )


def test_a_pass_on_the_reporting_half_alone_is_no_pass(tmp_path):
    shards = [each | {"labels": run_model(linear(), **each)[0].argmax(1)} for each in vectors(4)]
    job = InProcessJob(tmp_path, model=linear(), data=write_shards(tmp_path / "data", *shards))
    first = json.loads(job.store.read(job.run("sample").calibration.kept.key))["shards"][0]["name"]
    shards[int(first[-5])]["labels"] = np.zeros(32, int)  # It is among those that choose.
    manifest, _ = calibrate(tmp_path, linear(), *shards, method="auto", quality={"min_accuracy": 90})
    assert (manifest.error.code, manifest.quality.accuracy < 80) == ("quality_gate", True)


PLUGIN = """
class Within:
    def __init__(self, tolerance):
        self.tolerance = tolerance

    def count(self, output, truth):
        return (abs(output - truth) <= self.tolerance).sum(), output.size

    def value(self, counts):
        return 100 * counts[0] / counts[1]
"""


def test_a_plug_in_is_found_by_its_entry_point(tmp_path, monkeypatch):
    (tmp_path / "within.py").write_text(PLUGIN)
    (info := tmp_path / "within-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: within\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[calibrant.metrics]\nwithin = within:Within\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "within", raising=False)
    metric, x = {"type": "within", "options": {"tolerance": 0.05}}, normal(32, 32)

    manifest, out = calibrate(tmp_path, linear(), {"x": x}, quality={"metrics": metric})
    errors = run_model(linear(), x=x)[0] - run_in_numpy(out / "model.int8-fp16.onnx", x=x)[0]
    assert manifest.quality.metrics[0].value == pytest.approx(100 * np.mean(abs(errors) <= 0.05), abs=2)
    assert (
        calibrate(tmp_path, linear(), {"x": x}, quality={"metrics": metric | {"min": 95}})[0].state
        == "failed"
    )
    error = refusal(tmp_path, model=linear(), precision="fp16", quality={"metrics": "within"})
    assert (error.code, "tolerance" in error.message) == ("metric_mismatch", True)
