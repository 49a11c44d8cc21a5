"""Real classic TensorRT on this machine's GPU: engines are built, run, gated, timed and published."""

import importlib.util

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from calibrant.errors import CalibrantError
from calibrant.manifest import Manifest
from calibrant.runtime.device import device_memory
from calibrant.runtime.runner import EngineRunner
from calibrant.spec import JobSpec
from calibrant.spec.build import BuilderOptions
from calibrant.spec.shapes import ShapeRange
from calibrant_workers.engines import self_test
from calibrant_workers.engines.builder import build_engine
from calibrant_workers.engines.library import Library
from calibrant_workers.engines.probe import this_host
from calibrant_workers.quantization.fp16 import widen
from tests.support import families
from tests.support.fleet import Fleet
from tests.support.lowering_cases import ASSERTED, RESPELT, X
from tests.support.messages import lacks
from tests.support.models import conv_model, normal, parse_model, run_model, sqnr_db, write_model
from tests.support.pipeline import calibrate, run_job, write_shards

GPU = this_host().gpu
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (GPU and importlib.util.find_spec("tensorrt")), reason="needs TensorRT and a GPU"),
]
HERE = {"runtime": "tensorrt", "targets": [GPU and GPU.name], "builder": {"optimization_level": 1}}


@pytest.fixture(scope="module", autouse=True)
def _kernels_stay_loaded():
    builder = Library("tensorrt").builder
    yield
    del builder


def run_plan(plan, profile=0, **feeds):
    with device_memory() as memory, EngineRunner(Library("tensorrt"), memoryview(plan), memory) as runner:
        runner.use_profile(profile)
        return runner.run(feeds)


def plan_of(tmp_path, model, **profile):
    ranges = {name: ShapeRange(min=ends[0], opt=ends[1], max=ends[-1]) for name, ends in profile.items()}
    path, options = write_model(model, tmp_path / "m.onnx"), BuilderOptions(optimization_level=1)
    return build_engine(Library("tensorrt"), path, GPU.capability, [ranges], options).plan


def test_a_worker_builds_runs_gates_times_and_publishes(tmp_path, redis_url):
    pixels = np.random.default_rng(0).integers(0, 256, (12, 16, 8, 8), np.uint8)
    spec = JobSpec(
        model=str(write_model(conv_model(), tmp_path / "model.onnx")),
        data=str(write_shards(tmp_path / "data", {"x": pixels})),
        inputs={"x": {"dtype": "uint8", "scale": 1 / 64, "offset": -2}},
        precision="int8",
        profiles=[
            {"x": {"min": [low, 16, 8, 8], "max": [high, 16, 8, 8]}} for low, high in ((1, 2), (4, 12))
        ],
        **HERE,
    )
    real = {"stage_package": "calibrant_workers.pipeline.stages", "lease_seconds": 60}
    with Fleet(tmp_path, redis_url, allow_local_paths=True, **real) as fleet:
        fleet.reconcile().start_workers()
        first, again = (fleet.wait(fleet.submit(spec), 200) for _ in range(2))
        assert (first.error, again.error) == (None, None)
        manifest, later = (
            Manifest.model_validate_json(fleet.read(j.id, "manifest.json")) for j in (first, again)
        )
        (engine,), (timings,) = manifest.engines, fleet.store.list("timing-caches/")
        plan, log = fleet.read(first.id, engine.path), fleet.read(again.id, engine.details["log"]).decode()
        files = {file.path for file in manifest.files}
    details = engine.details
    assert (engine.precision, engine.executed, details["speedup"]["basis"]) == ("int8", True, "measured")
    assert details["kernels"]["products"] == {"int8": 2}
    assert details["execution"]["layer_precisions"]["int8"] >= 2
    assert [each["samples"] for each in details["execution"]["profiles"]] == [12, 12]
    assert details["execution"]["sqnr_db"] == pytest.approx(manifest.quality.sqnr_db, abs=1.5)
    assert {details["graph"], details.get("lowered_graph", details["graph"])} <= files
    assert (timings.size > 500, "[ERROR]" in log) == (True, False)
    assert "timing_cache_refused" not in [warning.code for warning in later.warnings]
    expected = run_model(conv_model(), x=np.float32(pixels) / 64 - 2)[0]
    assert sqnr_db(expected, run_plan(plan, 1, x=pixels)["y"]) > manifest.quality.sqnr_db - 1.5


@pytest.mark.parametrize("family", ["residual", "silu", "depthwise", "upsampling", "transformer", "affine"])
def test_an_engine_gives_what_was_simulated(tmp_path, family):
    model, data = getattr(families, family)()
    # Only the batch varies, or 8.6 would get no quantized attention.
    profile = {name: {"min": [1, *each.shape[1:]], "max": [*each.shape]} for name, each in data.items()}
    spec = {"method": "auto", "precision": "int8", "profiles": [profile], **HERE}
    manifest, out = calibrate(tmp_path, model, data, **spec)
    (engine,) = manifest.engines
    assert engine.error is None
    (actual,) = run_plan((out / engine.path).read_bytes(), **data).values()
    simulated = engine.details.get("quality", {}).get("sqnr_db", manifest.quality.sqnr_db)
    assert sqnr_db(run_model(model, **data)[0], actual) > simulated - 1.5
    assert "graph_not_fused" not in [warning.code for warning in manifest.warnings]


def test_int8_and_fp16_products_keep_their_rows_apart_at_any_length(tmp_path):
    model, data = families.transformer()
    manifest, out = calibrate(tmp_path, model, data, precision="int8", keep_float=["o0_node"])
    sizes = (1, 1), (32, 24), (32, 512)
    ends = {"x0": [[n, t, 128] for n, t in sizes], "mask": [[n, 1, 1, t] for n, t in sizes]}
    plan = plan_of(tmp_path, onnx.load(out / "model.int8-fp16.onnx"), **ends)
    feeds = {"x0": data["x0"][:7], "mask": data["mask"][:7]}
    (actual,) = run_plan(plan, **feeds).values()
    assert sqnr_db(run_model(model, **feeds)[0], actual) > manifest.quality.sqnr_db - 3


@pytest.mark.parametrize("case", ASSERTED)
def test_graphs_that_stopped_the_builder_give_engines(tmp_path, case):
    x = normal(4, 32, 8, 8)
    actual = run_plan(plan_of(tmp_path, ASSERTED[case], x=(x.shape, x.shape)), x=x)["y"]
    widen(in_fp32 := ir.from_proto(ASSERTED[case]))  # ONNX Runtime up to 1.27 truncates in an FP16 Q.
    assert sqnr_db(run_model(ir.to_proto(in_fp32), x=x)[0], actual) > 30


def test_nodes_that_would_overflow_fp16_are_held_in_fp32(tmp_path):
    graph = """g (float[N,64] x) => (float[N,64] y) {
        m = MatMul(x, w)  squares = Mul(m, m)  power = ReduceMean<axes=[1]>(squares)  rms = Sqrt(power)
        y = Div(m, rms) }"""
    model, data = parse_model(graph, w=normal(64, 64, scale=100)), {"x": normal(16, 64, seed=1)}
    (engine,) = calibrate(tmp_path, model, data, precision="fp16", **HERE)[0].engines
    assert (engine.error, engine.details["execution"]["sqnr_db"] > 50) == (None, True)


def test_an_engine_with_a_non_finite_output_is_not_published_even_without_data(tmp_path):
    graph = "g (float[N,64] x) => (float[N,64] y) { a = MatMul(x, w)  b = MatMul(a, w)  y = MatMul(b, v) }"
    model = parse_model(graph, w=np.full((64, 64), 100, "f"), v=normal(64, 64, scale=1e-3))
    profile = {"x": {"min": [1, 64], "max": [4096, 64]}}
    manifest, out = run_job(tmp_path, model=model, precision="fp16", profiles=[profile], **HERE)
    (engine,) = manifest.engines
    if engine.error:  # A weakly typed builder may also have chosen FP32.
        assert (engine.error.code, lacks(engine.error.message, "NaN or infinite")) == ("quality_gate", [])
    else:
        assert np.isfinite(run_plan((out / engine.path).read_bytes(), x=np.ones((4096, 64), "f"))["y"]).all()


@pytest.mark.parametrize("case", RESPELT)
def test_newer_spellings_keep_their_results(tmp_path, case):
    manifest, out = calibrate(tmp_path, RESPELT[case], X, precision="fp32", **HERE)
    assert manifest.error is None
    actual = run_plan((out / manifest.engines[0].path).read_bytes(), **X)["y"]
    assert sqnr_db(run_model(RESPELT[case], **X)[0], actual) > 60


def test_shapes_that_come_from_an_input_or_from_the_data(tmp_path):
    graph = """g (float[12] x, int64[2] to, float gain) => (float[A,B] y, int64[1,K] found) {
        r = Reshape(x, to)  y = Mul(r, gain)  found = NonZero(x) }"""
    plan = plan_of(tmp_path, parse_model(graph), to=([3, 4], [3, 4]))
    for x in np.zeros(12, "f"), np.float32([0, 2, 0, 0, 1, 0] * 2):
        outputs = run_plan(plan, x=x, to=np.int64([3, 4]), gain=np.float32(2))
        np.testing.assert_array_equal(outputs["y"], x.reshape(3, 4) * 2)
        np.testing.assert_array_equal(outputs["found"], np.nonzero(x))


def test_a_node_that_the_parser_refuses_is_named(tmp_path):
    model = parse_model("g (float[2] x) => (float[2] y) { r = Relu(x)  y = acme.Twirl(r) }")
    model.opset_import.add(domain="acme", version=1)
    with pytest.raises(CalibrantError) as raised:
        plan_of(tmp_path, model)
    assert not lacks(raised.value.message, '"y_node"', "Twirl")


def test_the_self_test_passes():
    assert "matched NumPy" in self_test.self_test("tensorrt")
