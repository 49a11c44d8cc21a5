"""Real TensorRT-RTX builds, which need no GPU."""

import hashlib

import pytest

from calibrant.jobs.steps import StepResult
from calibrant.manifest import Manifest
from calibrant.record import Problem
from tests.support.messages import lacks
from tests.support.models import conv_model, normal, parse_model, write_conv_shards
from tests.support.pipeline import InProcessJob, run_job


@pytest.fixture
def calibrated(tmp_path):
    return {"model": conv_model(), "data": write_conv_shards(tmp_path / "data", shards=1), "method": "max"}


def test_each_distinct_target_is_built_once_and_an_impossible_one_fails_alone(tmp_path, calibrated):
    targets = ["t4", "v100", "RTX 3080", "sm_86", {"gpu": "a10", "precision": "fp16"}]
    manifest, out = run_job(tmp_path, targets=targets, webhook="https://hooks.example/s3cret", **calibrated)

    assert [(engine.target, engine.path) for engine in manifest.engines] == [
        ("sm75", "engines/sm75/model.plan"),
        ("sm70", None),
        ("sm86", "engines/sm86/model.plan"),
        ("sm86", "engines/sm86-fp16/model.plan"),
    ]
    assert manifest.state == "partial"
    assert (manifest.error.code, lacks(manifest.error.message, "v100", "sm70")) == ("unsupported_target", [])
    assert not lacks(manifest.engines[1].error.message, "runtime: tensorrt", "10.4")
    plans = [(out / engine.path).read_bytes() for engine in manifest.engines if engine.path]
    assert len(set(plans)) == 3
    assert all(plan.startswith(b"vtrt") for plan in plans)
    t4 = manifest.engines[0]
    assert (t4.runtime, t4.os, t4.executed) == ("tensorrt-rtx", "linux", False)
    assert "rtx_turing_unlisted" in [warning.code for warning in manifest.warnings]
    assert "s3cret" not in (out / "manifest.json").read_text()

    on_disk = {str(p.relative_to(out)): hashlib.sha256(p.read_bytes()).hexdigest() for p in out.rglob("*.*")}
    del on_disk["manifest.json"]
    assert {file.path: file.sha256 for file in manifest.files} == on_disk


def test_one_set_of_scales_serves_a_landscape_and_a_portrait_profile(tmp_path, calibrated):
    graph = "g (float[N,16,H,W] x) => (float[N,16,H,W] y) { y = Conv<pads=[1,1,1,1]>(x, w) }"
    profiles = [
        {"x": {"min": [1, 16, *s], "opt": [1, 16, *s], "max": [2, 16, *s]}} for s in ([8, 16], [16, 8])
    ]
    calibrated["model"] = parse_model(graph, w=normal(16, 16, 3, 3))
    manifest, _ = run_job(tmp_path, targets=["rtx3080"], profiles=profiles, **calibrated)
    assert manifest.state == "succeeded"
    assert manifest.engines[0].details["profiles"] == profiles


def test_fp8_builds_for_ada(tmp_path, calibrated):
    manifest, _ = run_job(tmp_path, targets=["l4"], precision="fp8", **calibrated)
    assert [(engine.target, engine.precision, engine.state) for engine in manifest.engines] == [
        ("sm89", "fp8", "succeeded")
    ]


def test_a_refused_build_names_the_layer_and_keeps_its_log_and_environment(tmp_path):
    model = parse_model("g (float[N,64] x) => (float[N,32] y) { y = MatMul(x, w) }", w=normal(64, 32))
    manifest, out = run_job(tmp_path, model=model, precision="fp32", targets=["t4", "rtx3080"])
    refused, built = manifest.engines
    assert (manifest.state, refused.state, built.state) == ("partial", "failed", "succeeded")
    assert refused.error.code == "fp32_product_unsupported"
    assert '"y_node"' in refused.error.message
    assert refused.details["environment"]["tensorrt_rtx"] == refused.runtime_version
    assert "FP32 GEMM" in (out / refused.details["log"]).read_text()
    assert "FP32 GEMM" not in (out / built.details["log"]).read_text()


def test_nothing_is_built_below_the_gate(tmp_path, calibrated):
    job = InProcessJob(tmp_path, targets=["t4"], quality={"min_sqnr_db": 140}, **calibrated)
    job.run()
    manifest = Manifest.model_validate_json(job.store.read(f"jobs/{job.id}/manifest.json"))
    assert (manifest.state, manifest.engines[0].state) == ("failed", "failed")
    assert "build" not in job.stages


def test_a_build_with_no_worker_says_what_it_needs_and_fails_alone(tmp_path):
    targets = ["v100", {"gpu": "t4", "version": "11.4"}, {"gpu": "t4", "runtime": "tensorrt-rtx"}]
    job = InProcessJob(tmp_path, model=conv_model(), precision="fp16", runtime="tensorrt", targets=targets)
    job.run(until="gate")
    outcome = job.run_step(job.step, job.results)
    wanted = {
        "build.tensorrt.sm70": ("sm70", "v100", "classic", "10.4"),
        "build.tensorrt.sm75.11.4": ("sm75", "t4", "classic", "11.4"),
        "build.tensorrt-rtx": ("TensorRT-RTX",),
    }
    assert [
        (step.queue, step.optional, lacks(step.needs, *wanted[step.queue])) for step in outcome.parallel
    ] == [(queue, True, []) for queue in wanted]

    unserved = StepResult(error=Problem(code="no_worker", message="nobody can"))
    job.step = outcome.then
    job.results = [unserved, unserved, StepResult(value=job.run_step(outcome.parallel[2]).value)]
    job.run()
    manifest = Manifest.model_validate_json(job.store.read(f"jobs/{job.id}/manifest.json"))
    assert (manifest.state, manifest.error.code) == ("partial", "no_worker")
    assert [engine.runtime for engine in manifest.engines] == ["tensorrt", "tensorrt", "tensorrt-rtx"]


@pytest.mark.parametrize(
    ("builder", "problem"),
    [
        ({"workspace_mib": 64, "optimization_level": 1, "tactic_sources": ["jit_convolutions"]}, None),
        ({"tactic_sources": ["cudnn"]}, '"cudnn"'),
        ({"plugins": ["libmine.so"]}, '"libmine.so"'),
    ],
)
def test_builder_options(tmp_path, builder, problem):
    manifest, _ = run_job(tmp_path, model=conv_model(), precision="fp16", targets=["a10"], builder=builder)
    assert manifest.state == ("failed" if problem else "succeeded")
    assert not problem or problem in manifest.error.message


def test_an_input_that_is_also_an_output_gets_its_profile(tmp_path):
    model = parse_model("g (float[N,8] x) => (float[N,8] y, float[N,8] x) { y = Relu(x) }")
    assert run_job(tmp_path, model=model, precision="fp16", targets=["a10"])[0].state == "succeeded"


def test_a_precision_below_the_gate_does_not_hold_back_another(tmp_path, calibrated):
    targets = ["a10", {"gpu": "a10", "precision": "fp16"}]
    manifest, _ = run_job(tmp_path, targets=targets, quality={"min_sqnr_db": 55}, **calibrated)
    assert manifest.state == "partial"
    assert [(engine.precision, engine.path) for engine in manifest.engines] == [
        ("int8", None),
        ("fp16", "engines/sm86-fp16/model.plan"),
    ]
