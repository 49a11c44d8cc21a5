import re
import shutil
import uuid
from itertools import takewhile
from types import SimpleNamespace

import numpy as np
import pytest

from calibrant.system.settings import Settings
from calibrant_workers.inference import device_arrays
from calibrant_workers.search import tune
from calibrant_workers.search.mixed_precision import next_counts, trusted
from tests.support import families
from tests.support.devices import needs_cuda
from tests.support.messages import lacks
from tests.support.models import normal, parse_model, run_model, sqnr_db
from tests.support.pipeline import InProcessJob, calibrate, read_ranges, run_job
from tests.support.quantizing import (
    Inspected,
    attention_model,
    pictures,
    residual_model,
    sentences,
    write_shards,
)

BUILT = "model.int8-fp16.onnx"
MODELS = {"residual": (residual_model, pictures), "attention": (attention_model, sentences)}


def splits(tmp_path, make):
    return {
        "data": write_shards(tmp_path / "calib", make),
        "eval_data": write_shards(tmp_path / "holdout", make),
    }


@pytest.mark.parametrize("name", MODELS)
def test_auto_beats_a_named_method_on_data_that_neither_saw(tmp_path, name):
    build, make = MODELS[name]
    data, new = splits(tmp_path, make), make(77)
    expected = run_model(build(), **new)[0]
    named, plain = run_job(tmp_path, model=build(), method="mse", **data)
    searched, tuned = run_job(tmp_path, model=build(), targets=["t4"], **data)
    plain_db, tuned_db = (sqnr_db(expected, run_model(out / BUILT, **new)[0]) for out in (plain, tuned))

    assert tuned_db > plain_db + 5
    assert searched.quality.sqnr_db == pytest.approx(tuned_db, abs=4)
    assert searched.engines[0].state == "succeeded"
    assert searched.quality.quantized_layers == searched.quality.layers
    assert (named.quality.method, named.quality.samples) == ("mse", 64)
    assert not any(entry["smoothing"] for entry in read_ranges(plain).values())
    assert any(entry["smoothing"] and entry["smoothing"]["folded"] for entry in read_ranges(tuned).values())
    quality = searched.quality  # With one candidate, the samples had nothing to choose.
    assert (quality.samples, quality.held_out, quality.chosen_on_same_samples) == (64, True, False)


@pytest.mark.parametrize(("shards", "expected"), [(1, (32, True)), (4, (64, False))])
def test_samples_that_chose_give_no_figure_or_that_is_owned_up_to(tmp_path, shards, expected):
    data = write_shards(tmp_path / "calib", vectors, shards)
    quality = run_job(tmp_path, model=fragile_model(), data=data, quality={"min_sqnr_db": 25})[0].quality
    assert (quality.samples, quality.chosen_on_same_samples) == expected


def test_the_result_depends_neither_on_the_order_of_shards_nor_on_a_bad_sample(tmp_path):
    data, other = write_shards(tmp_path / "a" / "calib", pictures, 6), tmp_path / "b" / "calib"
    other.mkdir(parents=True)
    for number, shard in enumerate(sorted(data.iterdir())):
        shutil.copy(shard, other / f"{9 - number}.npz")
    x = np.load(other / "9.npz")["x"]
    np.savez(other / "9.npz", x=np.concatenate([np.full_like(x[:1], np.nan), x]))
    limits = {"quality": {"samples": 32}, "search": {"samples": 32}}
    first, second = (
        run_job(each.parent, model=residual_model(), data=each, **limits)[1] for each in (data, other)
    )
    for name in ("ranges.json", BUILT):
        assert (first / name).read_bytes() == (second / name).read_bytes()


@pytest.mark.parametrize("budget", [1, 2, 5])
def test_the_search_keeps_to_its_budget(tmp_path, budget):
    job = InProcessJob(
        tmp_path,
        model=residual_model(),
        search={"max_candidates": budget},
        quality={"min_sqnr_db": 90},
        **splits(tmp_path, pictures),
    )
    job.run()
    searching = takewhile(lambda line: "looking for the layers" not in line, job.log)
    assert sum(bool(re.search(r": [-\d.]+ dB", line)) for line in searching) == budget - 1
    assert ("tune" in job.steps) == (budget > 1)


def test_neurons_that_fire_rarely_are_not_scaled_as_if_they_never_did(tmp_path):
    model = parse_model("g (float[N,256] x) => (float[N,32] y) { y = MatMul(x, w) }", w=normal(256, 32))

    def make(seed):
        x = normal(16, 256, seed=seed, scale=0.3)
        x[np.arange(16), np.random.default_rng(seed).integers(0, 256, 16)] = 20
        return {"x": x}

    _, out = run_job(tmp_path, model=model, **splits(tmp_path, make))
    rows = re.findall(
        r'<td>([^<]*tuned[^<]*)<td class="number">([-\d.]+) dB', (out / "report.html").read_text()
    )
    assert min(float(db) for _, db in rows) > 25


def fragile_model():
    """Of five layers, the third reads a tensor with one huge value in each row, in no fixed channel."""
    graph = """g (float[N,32] x) => (float[N,32] y) {
        a = MatMul(x, w0)  b = MatMul(a, w1)  top = Hardmax(x)  spike = Mul(top, height)  c = Add(b, spike)
        fragile = MatMul(c, same)  d = Clip(fragile, low, high)  e = MatMul(d, w2)  y = MatMul(e, w3) }"""
    turns = {f"w{n}": np.linalg.qr(normal(32, 32, seed=n))[0] for n in range(4)}
    bounds = {"height": np.float32(300), "low": np.float32(-3), "high": np.float32(3)}
    return parse_model(graph, same=np.eye(32, dtype="f"), **turns, **bounds)


def vectors(seed):
    return {"x": normal(32, 32, seed=seed)}


@pytest.mark.parametrize("method", ["auto", "max"])
def test_recovery_keeps_only_the_layer_to_blame_in_fp16(tmp_path, method):
    manifest, out = run_job(
        tmp_path,
        model=fragile_model(),
        method=method,
        quality={"min_sqnr_db": 25},
        **splits(tmp_path, vectors),
    )
    graph = Inspected(out / BUILT)
    assert [node.name for node in graph.of_type("MatMul") if not any(graph.reads_quantized(node.name))] == [
        "fragile_node"
    ]
    assert manifest.quality.sqnr_db >= 25
    assert (manifest.quality.quantized_share, manifest.quality.chosen_on_same_samples) == (0.8, False)
    assert "layers_kept_float" in [warning.code for warning in manifest.warnings]


@pytest.mark.parametrize(
    ("gate", "share"), [({"min_sqnr_db": 90}, 0.6), ({"min_sqnr_db": 25, "min_quantized_share": 0.9}, 1)]
)
def test_a_gate_out_of_reach_fails_with_the_best_figure_and_the_layers_to_blame(tmp_path, gate, share):
    manifest, out = run_job(
        tmp_path,
        model=fragile_model(),
        method="max",
        quality=gate,
        targets=["t4"],
        **splits(tmp_path, vectors),
    )
    assert (manifest.state, manifest.error.code, manifest.quality.quantized_share) == (
        "failed",
        "quality_gate",
        share,
    )
    assert f"{manifest.quality.sqnr_db:.2f} dB" in manifest.error.message
    assert re.findall(r'"(\w+)"', manifest.error.message)[:2] == ["y", "fragile_node"]
    assert sorted(path.name for path in out.iterdir()) == ["manifest.json", "ranges.json", "report.html"]


@pytest.mark.parametrize("fewest", [0, 1, 2, 7, 23, 40, 41])
def test_recovery_finds_the_fewest_layers_in_a_few_rounds(fewest):
    passed, rounds = {}, 0
    while counts := next_counts(passed, 40):
        passed |= {count: count >= fewest for count in counts}
        rounds += 1
    assert min((count for count in passed if passed[count]), default=41) == fewest
    assert rounds <= 4


def test_recovery_does_not_trust_a_lucky_pass():
    def trial(passed, is_sure, score_db):
        return SimpleNamespace(passed=passed, is_sure=is_sure, score_db=score_db)

    lucky = {1: trial(True, False, 29), 2: trial(False, False, 29), 4: trial(True, False, 30)}
    assert trusted(lucky) == {1: False, 2: False, 4: True}
    assert trusted(lucky | {8: trial(True, True, 40)}) == {1: False, 2: False, 4: False, 8: True}


def test_labels_in_the_shards_give_accuracy_and_its_gate(tmp_path):
    model = residual_model()

    def labelled(seed):
        labels = run_model(model, **pictures(seed))[0].argmax(1)
        labels[:4] += 1
        return pictures(seed) | {"labels": labels}

    manifest, _ = run_job(
        tmp_path, model=model, method="max", quality={"min_accuracy": 80}, **splits(tmp_path, labelled)
    )
    assert manifest.quality.outputs["y"].float_accuracy == 75
    assert (manifest.error.code, lacks(manifest.error.message, "accuracy", "80%")) == ("quality_gate", [])


@pytest.mark.parametrize("name", [pytest.param(name, marks=needs_cuda) for name in MODELS])
def test_the_whole_search_runs_on_cuda(tmp_path, name):
    build, make = MODELS[name]
    settings = Settings(
        home=tmp_path / "home", store_url=str(tmp_path / "store"), allow_local_paths=True, device="cuda"
    )
    manifest, out = run_job(tmp_path, settings=settings, model=build(), **splits(tmp_path, make))
    assert manifest.provenance["calibration"]["providers"][0]["provider"] == "CUDAExecutionProvider"
    on_cpu = sqnr_db(run_model(build(), **make(77))[0], run_model(out / "model.int8.onnx", **make(77))[0])
    assert on_cpu > 35
    assert manifest.quality.sqnr_db == pytest.approx(on_cpu, abs=4)


@pytest.mark.parametrize("name", [pytest.param(name, marks=needs_cuda) for name in MODELS])
def test_tuning_on_cuda_matches_the_cpu_also_for_layers_that_do_not_fit(tmp_path, monkeypatch, name):
    build, make = MODELS[name]
    data, new = splits(tmp_path, make), [make(seed) for seed in range(70, 80)]

    def job_on(device):
        root = tmp_path / uuid.uuid4().hex
        settings = Settings(home=root, store_url=str(root / "store"), allow_local_paths=True, device=device)
        job = InProcessJob(root, settings, model=build(), **data)
        models = build(), job.finish()[1] / "model.int8.onnx"
        outputs = [np.concatenate([run_model(model, **each)[0].ravel() for each in new]) for model in models]
        return sqnr_db(*outputs), any("too large for the GPU" in line for line in job.log)

    on_cpu = pytest.approx(job_on("cpu")[0], abs=0.5)
    assert job_on("cuda") == (on_cpu, False)
    monkeypatch.setattr(device_arrays, "_MEMORY_SHARE", 2e-6)
    assert job_on("cuda") == (on_cpu, True)


@pytest.mark.parametrize("family", ["residual", "transformer"])
def test_tuning_in_many_groups_gives_what_tuning_in_one_does(tmp_path, monkeypatch, family):
    def result(name):
        (folder := tmp_path / name).mkdir()
        manifest, out = calibrate(folder, *getattr(families, family)(), method="auto")
        return manifest.quality.sqnr_db, (out / "model.int8.onnx").stat().st_size

    at_once = result("one")
    monkeypatch.setattr(tune, "_GROUP_BYTES", {"cpu": 0, "cuda": 0})
    assert result("many") == pytest.approx(at_once, abs=0.1)
