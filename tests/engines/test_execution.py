"""Running, gating and timing an engine on its own GPU, against the stand-in."""

import itertools
import sys

import numpy as np
import pytest

from tests.support.classic.host_cuda import HostCuda
from tests.support.messages import lacks
from tests.support.models import conv_profile, normal, parse_model
from tests.support.pipeline import run_job


def test_an_engine_is_run_and_gated_on_every_profile(tmp_path, worker, job):
    trt = worker()
    manifest, out = run_job(
        tmp_path,
        precision="int8",
        profiles=[conv_profile(1, 2), conv_profile(4, 5)],
        exports=["triton"],
        name="net",
        **job,
    )
    (engine,) = manifest.engines
    trial = engine.details["execution"]
    assert (engine.state, engine.executed, engine.runtime) == ("succeeded", True, "tensorrt")
    assert [profile["samples"] for profile in trial["profiles"]] == [7, 7]
    assert trial["sqnr_db"] == pytest.approx(manifest.quality.sqnr_db, abs=0.5)
    assert trial["layer_precisions"] == {"int8": 2}
    assert {(profile, shapes["x"][0]) for profile, shapes in trt.runs} == {(0, 1), (0, 2), (1, 4), (1, 5)}
    assert (out / "triton/10.4.0/net/1/sm75.plan").read_bytes() == (out / engine.path).read_bytes()
    assert sys.modules["pycuda.driver"].live == {}


@pytest.mark.parametrize(
    ("distort", "reason"),
    [
        (lambda y, profile: y * 0.3, "20 dB"),
        (lambda y, profile: np.where(y > 2, np.inf, y), "NaN or infinite"),
        (lambda y, profile: y * (0.83 if profile == 3 else 1), "in profile 4"),
    ],
)
def test_an_engine_that_fails_the_gate_is_not_published(tmp_path, worker, job, distort, reason):
    worker().distort = distort
    manifest, out = run_job(tmp_path, profiles=[conv_profile(1, size) for size in (7, 8, 9, 10)], **job)
    (engine,) = manifest.engines
    assert (manifest.state, engine.executed, engine.error.code) == ("failed", True, "quality_gate")
    assert reason in engine.error.message
    assert not list(out.rglob("*.plan"))


def test_a_profile_that_no_sample_fits_is_run_and_reported_as_not_gated(tmp_path, worker, job):
    trt = worker()
    graph = "g (float[N,16,H,W] x) => (float[N,16,H,W] y) { y = Conv<pads=[1,1,1,1]>(x, w) }"
    job["model"] = parse_model(graph, w=normal(16, 16, 3, 3))
    manifest, _ = run_job(tmp_path, profiles=[conv_profile(1, 8), conv_profile(1, 2, 16, 12, 4)], **job)
    portrait = manifest.engines[0].details["execution"]["profiles"][1]
    assert portrait["samples"] == 0
    assert portrait["sqnr_db"] > 20
    assert (1, {"x": (2, 16, 12, 4)}) in trt.runs
    assert "profile 2" in next(w.message for w in manifest.warnings if w.code == "profile_not_gated")


def test_int8_for_a_v100_builds_with_a_warning_and_running_can_be_turned_off(tmp_path, worker, job):
    trt = worker(name="Tesla V100-SXM2-16GB", capability=70)
    manifest, _ = run_job(tmp_path, builder={"execute": False}, **job | {"targets": ["v100"]})
    assert (manifest.state, manifest.engines[0].executed, trt.runs) == ("succeeded", False, [])
    assert "precision: fp16" in next(w.message for w in manifest.warnings if w.code == "v100_int8")


def test_an_engine_is_held_to_the_task_metric(tmp_path, worker, job):
    quality = {"min_sqnr_db": -20, "metrics": {"type": "segmentation", "max_drop": 20}}
    stand_in = worker()
    (engine,) = run_job(tmp_path, quality=quality, **job)[0].engines
    assert engine.details["execution"]["metrics"][0]["value"] > 80
    stand_in.distort = lambda y, profile: np.roll(y, 1, 1)
    (engine,) = run_job(tmp_path, quality=quality, **job)[0].engines
    assert (engine.error.code, "segmentation" in engine.error.message) == ("quality_gate", True)


@pytest.mark.parametrize(
    ("precision", "int8_ms", "chosen", "speedup"),
    [
        ("auto", 2, "int8", 1.5),
        ("auto", 4, "fp16", 1),
        (None, 2, "int8", 1.5),
        (None, 2.99, "fp16", 1),
        (None, 4, "fp16", 1),
        ("int8", 4, "int8", 0.75),
    ],
)
def test_unless_int8_is_named_the_engine_that_is_measured_faster_is_taken(
    tmp_path, monkeypatch, worker, job, precision, int8_ms, chosen, speedup
):
    trt, ran = worker(), []

    def run(model):
        ran.append(int8_ms if any(node.op_type == "QuantizeLinear" for node in model.graph.node) else 3)

    trt.on_run = run
    monkeypatch.setattr(HostCuda.Event, "time_since", lambda end, start: ran[-1])
    manifest, out = run_job(tmp_path, precision=precision, **job)
    (engine,) = manifest.engines
    assert (engine.precision, engine.executed, (out / "model.int8.onnx").exists()) == (chosen, True, True)
    assert ("measured" in engine.details.get("reason", "")) == (precision == "auto" or chosen == "fp16")
    assert engine.details["speedup"] == {"over": "fp16", "value": speedup, "basis": "measured"}
    assert engine.details["kernels"]["products"] == {chosen: 2}
    assert len(list(itertools.groupby(ran))) > 6  # They took turns.


@pytest.mark.parametrize(
    ("spec", "gets_fp16"),
    [({"precision": "auto"}, True), ({}, True), ({"quality": {"min_sqnr_db": 20}}, False)],
)
def test_fp16_stands_in_for_an_engine_that_misses_on_the_gpu_unless_the_limit_is_the_users(
    tmp_path, monkeypatch, worker, job, spec, gets_fp16
):
    trt, is_int8 = worker(), []
    trt.on_run = lambda model: is_int8.append(any(n.op_type == "QuantizeLinear" for n in model.graph.node))
    trt.distort = lambda y, profile: y * (0.3 if is_int8[-1] else 1)
    monkeypatch.setattr(HostCuda.Event, "time_since", lambda end, start: 1 if is_int8[-1] else 2)
    (engine,) = run_job(tmp_path, **spec, **job)[0].engines
    assert (engine.state, engine.precision) == (("succeeded", "fp16") if gets_fp16 else ("failed", "int8"))
    assert "missed the quality gate" in (engine.details["reason"] if gets_fp16 else engine.error.message)


@pytest.mark.parametrize("spoilt", [np.nan, np.inf])
@pytest.mark.parametrize("source", ["no data", "an earlier job", "a profile with no sample"])
def test_no_engine_with_a_non_finite_output_is_published(tmp_path, worker, job, source, spoilt):
    graph = "g (float[N,16,H,W] x) => (float[N,16,H,W] y) { y = Conv<pads=[1,1,1,1]>(x, w) }"
    job |= {"model": parse_model(graph, w=normal(16, 16, 3, 3)), "precision": "fp16"}
    job |= {"profiles": [conv_profile(1, 8), conv_profile(1, 2, 16, 12, 4)]}
    trt = worker()
    if source == "an earlier job":
        job["model"] = f"job://{run_job(tmp_path, **job)[0].job}"
    if source != "a profile with no sample":
        del job["data"]
    trt.distort = lambda y, profile: np.where(y == y.max(), spoilt, y) if profile else y
    manifest, out = run_job(tmp_path, **job)
    assert (manifest.error.code, lacks(manifest.error.message, "profile 2", "NaN or infinite")) == (
        "quality_gate",
        [],
    )
    assert not list(out.rglob("*.plan"))


def test_an_infinity_that_the_model_gives_too_is_no_fault(tmp_path, worker):
    worker()
    model = parse_model(
        "g (float[N,4] x) => (float[N,4] y) { y = Add(x, mask) }", mask=np.float32([0, 0, 0, -np.inf])
    )
    assert (
        run_job(tmp_path, model=model, precision="fp32", runtime="tensorrt", targets=["t4"])[0].error is None
    )
