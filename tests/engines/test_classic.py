"""What differs between classic TensorRT's versions and between cards, against the stand-in."""

import json

import numpy as np
import onnx
import pytest

from calibrant.catalog import EngineQuery, choose_engine
from calibrant.errors import SpecError
from calibrant.store.index import entry_of
from calibrant_workers.pipeline import contenders, timing_caches
from tests.support import families
from tests.support.lowering_cases import RESPELT, X
from tests.support.messages import lacks
from tests.support.models import conv_model, normal, parse_model
from tests.support.pipeline import InProcessJob, calibrate, run_job

TIMINGS = "timing-caches/tesla-t4/10.4.0-linux-x86_64"


def test_timings_are_shared_by_gpu_and_version_and_never_trusted_blindly(tmp_path, worker):
    def timings_given(version="10.4", name="Tesla T4", attempt=1):
        trt = worker(version, name)
        job = InProcessJob(tmp_path, model=conv_model(), precision="fp16", runtime="tensorrt", targets=["t4"])
        job.run(until="gate")
        outcome, job.attempt = job.run_step(job.step, job.results), attempt
        result = job.run_step(outcome.parallel[0]).value
        assert result["engine"]["state"] == "succeeded"
        return trt.builds[-1].timings_given, "timing_cache_refused" in [w["code"] for w in result["warnings"]]

    assert timings_given() == (b"", False)
    assert timings_given() == (b"timed;", False)
    assert timings_given(version="11.4") == timings_given(name="GeForce RTX 2080") == (b"", False)

    stored = tmp_path / "store" / TIMINGS
    stored.write_bytes(stored.read_bytes()[:-1])
    assert timings_given() == (b"", True)
    assert timings_given() == (b"timed;", False)

    timing_caches.save_timings(InProcessJob(tmp_path, model=conv_model()).store, TIMINGS, b"another driver's")
    assert timings_given() == (b"", True)
    assert timings_given(attempt=2) == (b"", False)


def test_tensorrt_8_6_builds_a_lowered_graph_that_is_published_with_its_fp32_nodes_held(tmp_path, worker):
    trt = worker("8.6")
    graph = """g (int64[N,4] ids) => (float[N,4,32] y) {
        e = Gather(table, ids)  m = MatMul(e, w)  squares = Mul(m, m)  power = ReduceMean<axes=[2]>(squares)
        rms = Sqrt(power)  y = Div(m, rms) }"""
    model = parse_model(graph, table=normal(50, 32), w=normal(32, 32, seed=1))
    data = {"ids": np.random.default_rng(0).integers(0, 50, (8, 4))}
    spec = {"runtime": "tensorrt", "targets": ["t4"], "precision": "int8", "exports": ["trt-cache"]}
    manifest, out = calibrate(tmp_path, model, data, **spec)
    details, config = manifest.engines[0].details, trt.builds[0]
    assert config.flags == {"FP16", "INT8", "PREFER_PRECISION_CONSTRAINTS"}
    held = [layer.name for layer in config.layers if layer.precision is not None and layer.output_types]
    assert held == ["squares_node", "power_node", "rms_node", "y_node"]
    lowered = onnx.load(out / details["lowered_graph"])
    assert (out / manifest.engines[0].path).read_bytes().endswith(lowered.SerializeToString())
    assert {each.key: json.loads(each.value) for each in lowered.metadata_props} == {
        "calibrant.fp32_nodes": held
    }
    assert details["int32_tensors"] == ["ids"]
    assert "int64_narrowed" in [warning.code for warning in manifest.warnings]
    assert (out / "calibration.cache").read_text().startswith("TRT-8601-")


@pytest.mark.parametrize("case", ["causal attention", "rms norm", "rotary positions", "swish"])
def test_tensorrt_8_6_builds_the_newest_operators_from_their_steps(tmp_path, worker, case):
    worker("8.6")
    target = {"gpu": "t4", "runtime": "tensorrt", "version": "8.6"}
    manifest, _ = calibrate(tmp_path, RESPELT[case], X, precision="fp16", targets=[target])
    (engine,) = manifest.engines
    assert (engine.error, engine.details["execution"]["sqnr_db"] > 50) == (None, True)


def test_tensorrt_8_6_is_given_no_constraint_where_nothing_is_held(tmp_path, worker):
    trt = worker("8.6")
    calibrate(tmp_path, *families.residual(), runtime="tensorrt", targets=["t4"], precision="int8")
    assert trt.builds[0].flags == {"FP16", "INT8"}


def test_tensorrt_8_6_keeps_its_timings_although_it_complains_of_them(tmp_path, worker, job):
    trt = worker("8.6")
    manifest, out = run_job(tmp_path, precision="int8", **job)
    assert [config.timings_given for config in trt.builds] == [b"", b"timed;"]
    assert "timing_cache_refused" not in [warning.code for warning in manifest.warnings]
    assert "[ERROR]" not in (out / manifest.engines[0].details["log"]).read_text()


@pytest.mark.parametrize(("shortest", "is_used"), [(24, True), (8, False)])
def test_tensorrt_8_6_gets_quantized_attention_only_at_a_fixed_length(
    tmp_path, monkeypatch, worker, shortest, is_used
):
    worker("8.6", "NVIDIA A10", 86)
    monkeypatch.setattr(contenders, "inspect_engine", lambda *_: None)  # It is one opaque layer.
    shapes = {"x0": lambda n, t: [n, t, 128], "mask": lambda n, t: [n, 1, 1, t]}
    profile = {name: {"min": of(1, shortest), "max": of(32, 24)} for name, of in shapes.items()}
    spec = {"runtime": "tensorrt", "targets": ["a10"], "precision": "int8", "profiles": [profile]}
    manifest, _ = calibrate(tmp_path, *families.transformer(), **spec)
    assert (manifest.engines[0].details["graph"] == "model.int8-fp16.tensorrt.onnx") == is_used
    assert any("length varies" in warning.message for warning in manifest.warnings) != is_used


def test_tensorrt_8_6_has_no_fp8(tmp_path, worker, job):
    worker("8.6", "NVIDIA L4", 89)
    job |= {"targets": ["l4"], "precision": "fp8"}
    assert not lacks(run_job(tmp_path, **job)[0].error.message, "8.6", "float8", "10.4")
    assert run_job(tmp_path, **job | {"precision": "auto"})[0].state == "succeeded"
    with pytest.raises(SpecError, match=r"8\.6 has no FP8"):
        run_job(tmp_path, **job | {"targets": [{"gpu": "l4", "version": "8.6"}]})


@pytest.mark.parametrize(
    ("targets", "level"),
    [
        (["a10", "rtx3080"], "SAME_COMPUTE_CAPABILITY"),
        (["rtx30xx"], "SAME_COMPUTE_CAPABILITY"),
        (["A10"], None),
    ],
)
def test_a_plan_for_other_cards_than_the_builders_is_made_for_the_whole_capability(
    tmp_path, worker, job, targets, level
):
    trt = worker("11.4", "NVIDIA A10", 86)
    manifest, _ = run_job(tmp_path, **job | {"targets": targets})
    (engine,) = manifest.engines
    assert engine.details.get("hardware_compatibility") == (level and level.lower())
    assert {getattr(config, "hardware_compatibility_level", None) for config in trt.builds} == {
        level and getattr(trt.checked.HardwareCompatibilityLevel, level)
    }
    assert "built_on_other_card" not in [warning.code for warning in manifest.warnings]


@pytest.mark.parametrize("version", ["8.6", "10.4"])
def test_before_10_9_each_card_gets_a_plan_from_a_worker_that_has_it(tmp_path, worker, version):
    spec = {"model": conv_model(), "precision": "fp16", "runtime": "tensorrt"}
    job, queues = InProcessJob(tmp_path, targets=["a10", "RTX 3080", "sm86"], **spec), []
    run_step = job.run_step

    def on_its_worker(step, inputs=()):
        queues.extend([step.queue] * (step.stage == "build"))
        worker(version, "NVIDIA GeForce RTX 3080" if "rtx3080" in step.queue else "NVIDIA A10", 86)
        return run_step(step, inputs)

    job.run_step = on_its_worker
    manifest, _ = job.finish()
    assert queues == ["build.tensorrt.sm86", "build.tensorrt.sm86.a10", "build.tensorrt.sm86.rtx3080"]
    assert [(each.path, each.details["environment"]["gpu"]["name"]) for each in manifest.engines] == [
        ("engines/sm86/model.plan", "NVIDIA A10"),
        ("engines/sm86-rtx3080/model.plan", "NVIDIA GeForce RTX 3080"),
    ]
    served = {
        gpu: choose_engine("net", [entry_of(manifest)], EngineQuery(capability=86, card=gpu)).path
        for gpu in ("a10", "rtx3080", "a40", None)
    }
    assert [path.split("/")[1] for path in served.values()] == ["sm86", "sm86-rtx3080", "sm86", "sm86"]

    alone, _ = run_job(tmp_path, targets=["a40"], **spec)
    assert (alone.state, "built_on_other_card" in [warning.code for warning in alone.warnings]) == (
        "succeeded",
        True,
    )
