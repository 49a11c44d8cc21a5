"""Jobs for classic TensorRT, against a stand-in that is held to the real 8.6, 10.4 and 11.4 bindings."""

import ast
import itertools
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest

from calibrant import runtime
from calibrant.catalog import EngineQuery, choose_engine
from calibrant.errors import SpecError
from calibrant.manifest import Manifest
from calibrant.runtime.device import device_memory
from calibrant.runtime.runner import EngineRunner
from calibrant.store.index import entry_of
from calibrant_workers import engines
from calibrant_workers.engines import self_test
from calibrant_workers.engines.inspection import layer_precisions
from calibrant_workers.engines.library import Library
from calibrant_workers.pipeline import contenders, timing_caches
from tests.support import families
from tests.support.classic.bindings import VERSIONS
from tests.support.classic.host_cuda import HostCuda
from tests.support.classic.machines import equip
from tests.support.messages import lacks
from tests.support.models import conv_model, normal, parse_model, write_conv_shards
from tests.support.pipeline import InProcessJob, calibrate, run_job

# What the source calls TensorRT's objects.
HOLDERS = {"trt", "builder", "network", "parser", "fault", "config", "bounds", "tensor", "cache", "runtime"}
HOLDERS |= {"_engine", "_context", "inspector", "engine", "context"}
RTX_ONLY = {
    "ComputeCapability",
    "num_compute_capabilities",
    "set_compute_capability",
    "create_runtime_config",
}
RTX_ONLY |= {"DynamicShapesKernelSpecializationStrategy", "dynamic_shapes_kernel_specialization_strategy"}
STRONG_ONLY = {"node_name", "node_operator", "get_tensor_profile_values"}
WEAK_ONLY = {
    "DataType",
    "ELEMENTWISE",
    "FLOAT",
    "dtype",
    "LayerType",
    "PLUGIN_V2",
    "get_layer",
    "node",
    "num_layers",
}
TIMINGS = "timing-caches/tesla-t4/10.4.0-linux-x86_64"


@pytest.fixture
def worker(monkeypatch):
    """Returns a function that gives this process a GPU and a TensorRT."""
    return partial(equip, monkeypatch)


@pytest.fixture
def job(tmp_path):
    data = write_conv_shards(tmp_path / "data", shards=1, samples=7)
    return {"model": conv_model(), "data": data, "method": "max", "runtime": "tensorrt", "targets": ["t4"]}


def batches(low, high, *rest):
    rest = rest or (16, 8, 8)
    return {"x": {"min": [low, *rest], "opt": [high, *rest], "max": [high, *rest]}}


def names_in_source():
    names = set()
    for package, module in (
        (engines, "library"),
        (engines, "builder"),
        (runtime, "library"),
        (runtime, "runner"),
    ):
        for node in ast.walk(ast.parse(Path(package.__file__).with_name(f"{module}.py").read_text())):
            if isinstance(node, ast.Attribute) and node.attr not in ("__version__", "items", "on_host"):
                path = ast.unparse(node.value).split(".")
                if path[-1] in HOLDERS or "trt" in path[-2:]:
                    names.add(node.attr)
    return names


@pytest.mark.parametrize("version", VERSIONS)
def test_every_name_and_signature_is_in_the_real_bindings(tmp_path, worker, job, version):
    trt = worker(version, "NVIDIA A10", 86)
    (tmp_path / "plugins").mkdir()
    source = b"void setLoggerFinder(void *finder) {}"
    subprocess.run(
        ["cc", "-shared", "-xc", "-", "-o", tmp_path / "plugins/libmine.so"], input=source, check=True
    )
    graph = """
        g (float[N,16,8,8] x, int64[2] to) => (float[A,B] y, int64[4,K] found) {
            c = Conv<pads=[1,1,1,1]>(x, w)
            y = Reshape(c, to)
            found = NonZero(x)
        }"""
    builder = {
        "workspace_mib": 4096,
        "optimization_level": 5,
        "tactic_sources": ["edge_mask_convolutions", "jit_convolutions"],
        "hardware_compatibility": "ampere_plus",
        "plugins": ["libmine.so"],
    }
    profile = batches(1, 2) | {"to": {"min": [1, 1024], "opt": [2, 1024], "max": [2, 1024]}}

    def run(model, **spec):
        running = InProcessJob(
            tmp_path, model=model, precision="fp32", runtime="tensorrt", targets=["a10"], **spec
        )
        running.settings = running.settings.replace(plugin_dir=tmp_path / "plugins")
        running.run()
        return Manifest.model_validate_json(running.store.read(f"jobs/{running.id}/manifest.json")).engines[0]

    pruned = normal(16, 16, 3, 3) * (np.arange(16) % 2 == 0).reshape(-1, 1, 1)
    engine = run(parse_model(graph, w=pruned), builder=builder, profiles=[profile, profile])
    assert (engine.state, engine.executed, engine.runtime_version) == (
        "succeeded",
        True,
        trt.checked.__version__,
    )
    config, real = trt.builds[0], trt.checked
    assert (config.workspace, config.builder_optimization_level) == (1 << 32, 5)
    sources = real.TacticSource
    assert config.tactic_sources == 1 << sources.EDGE_MASK_CONVOLUTIONS | 1 << sources.JIT_CONVOLUTIONS
    kind = "EXPLICIT_BATCH" if version == "8.6" else "STRONGLY_TYPED"
    assert (config.network_flags, config.flags) == (
        1 << getattr(real.NetworkDefinitionCreationFlag, kind),
        {"SPARSE_WEIGHTS"},
    )
    assert config.hardware_compatibility_level.name == "AMPERE_PLUS"
    assert trt.plugins == [str(tmp_path / "plugins/libmine.so")]

    custom = parse_model("g (float[2] x) => (float[2] y) { y = acme.Twirl(x) }")
    custom.opset_import.add(domain="acme", version=1)
    assert not lacks(run(custom, builder=builder).error.message, '"y_node"', "Twirl", "Plugin")
    assert "NumPy" in self_test.self_test("tensorrt")
    assert names_in_source() - RTX_ONLY - trt.checked.used == (STRONG_ONLY if version == "8.6" else WEAK_ONLY)


def test_tensorrt_rtx_compiles_its_kernels_before_an_engine_is_timed(monkeypatch, worker):
    trt = worker("rtx")
    plan = b"[]\n" + parse_model("g (float[2] x) => (float[2] y) { y = Neg(x) }").SerializeToString()
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", trt.checked)
    with device_memory() as memory, EngineRunner(Library("tensorrt-rtx"), plan, memory) as runner:
        runner.use_profile(0)
        assert runner.run({"x": np.float32([1, -2])})["y"].tolist() == [-1, 2]
        assert layer_precisions(runner) == {}
    assert trt.runtime_config.dynamic_shapes_kernel_specialization_strategy.name == "EAGER"


@pytest.mark.parametrize(
    "mistake",
    [
        lambda trt, builder: trt.IInt8EntropyCalibrator2,
        lambda trt, builder: builder.platform_has_fast_int8,
        lambda trt, builder: builder.create_network("strongly typed"),
        lambda trt, builder: builder.create_builder_config().set_timing_cache(b""),
        lambda trt, builder: builder.create_builder_config().set_memory_pool_limit(0, 1 << 20),
        lambda trt, builder: setattr(builder.create_builder_config(), "max_workspace_size", 1),
    ],
)
def test_the_check_catches_wrong_calls(worker, mistake):
    trt = worker("11.4").checked
    with pytest.raises(AssertionError, match=r"has no|fits none"):
        mistake(trt, trt.Builder(trt.ILogger()))


def test_an_engine_is_run_and_gated_on_every_profile(tmp_path, worker, job):
    trt = worker()
    manifest, out = run_job(
        tmp_path,
        precision="int8",
        profiles=[batches(1, 2), batches(4, 5)],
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
    manifest, out = run_job(tmp_path, profiles=[batches(1, size) for size in (7, 8, 9, 10)], **job)
    (engine,) = manifest.engines
    assert (manifest.state, engine.executed, engine.error.code) == ("failed", True, "quality_gate")
    assert reason in engine.error.message
    assert not list(out.rglob("*.plan"))


def test_a_profile_that_no_sample_fits_is_run_and_reported_as_not_gated(tmp_path, worker, job):
    trt = worker()
    graph = "g (float[N,16,H,W] x) => (float[N,16,H,W] y) { y = Conv<pads=[1,1,1,1]>(x, w) }"
    job["model"] = parse_model(graph, w=normal(16, 16, 3, 3))
    manifest, _ = run_job(tmp_path, profiles=[batches(1, 8), batches(1, 2, 16, 12, 4)], **job)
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
    job |= {"profiles": [batches(1, 8), batches(1, 2, 16, 12, 4)]}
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
