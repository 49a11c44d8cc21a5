"""What TensorRT-RTX really compiles of each family, and what a job makes of that."""

import numpy as np
import pytest

from calibrant.cli.summary import describe_result
from calibrant.errors import CalibrantError
from calibrant.jobs.records import Job
from calibrant_workers.pipeline import contenders
from tests.support import families
from tests.support.messages import lacks
from tests.support.models import normal, parse_model, run_model, sqnr_db
from tests.support.pipeline import calibrate, refusal, run_job, write_shards
from tests.support.quantizing import Inspected
from tests.support.scoring import run_in_numpy


def built(tmp_path, family, *targets, **spec):
    model, data = family
    manifest, out = calibrate(tmp_path, model, data, targets=targets or ["rtx3080"], **spec)
    return manifest, out, [engine.details for engine in manifest.engines]


def codes(manifest):
    return {warning.code for warning in manifest.warnings}


def without_forms(root, manifest):
    """As the first release would have left it."""
    path = root / "store/jobs" / manifest.job / "manifest.json"
    path.write_text(manifest.replace(provenance=manifest.provenance | {"forms": {}}).model_dump_json())
    return f"job://{manifest.job}"


def wide_layers(width=1024):
    graph = f"""g (float[N,{width}] x) => (float[N,{width}] y) {{
        a = MatMul(x, w1)  r = Relu(a)  y = MatMul(r, w2) }}"""
    weights = {f"w{n}": normal(width, width, seed=n, scale=0.03) for n in (1, 2)}
    return parse_model(graph, **weights), {"x": normal(32, width)}


LARGE_BATCH = {"profiles": [{"x": {"min": [1, 1024], "max": [65536, 1024]}}]}


@pytest.mark.parametrize(
    ("family", "products", "in_float"),
    [
        (families.residual, {"int8": 4}, None),
        (families.silu, {"int8": 3}, None),
        (families.depthwise, {"int8": 3, "fp16": 1}, ["c1_node"]),
        (families.upsampling, {"int8": 2, "fp16": 1}, ["up_node"]),
    ],
)
def test_convolutions_move_far_fewer_bytes_than_from_the_standard_graph(tmp_path, family, products, in_float):
    manifest, out, (own,) = built(tmp_path, family())
    assert (own["kernels"]["products"], own.get("not_quantized")) == (products, in_float)
    assert ("not_quantized_in_engine" in codes(manifest)) == bool(in_float)
    standard = (
        run_job(tmp_path, model=without_forms(tmp_path, manifest), targets=["rtx3080"])[0].engines[0].details
    )
    assert (own["graph"], standard["graph"]) == ("model.int8-fp16.rtx.onnx", "model.int8-fp16.onnx")
    assert own["kernels"]["mib_moved"] < 0.8 * standard["kernels"]["mib_moved"]

    model, data = family()
    scored = sqnr_db(run_model(model, **data)[0], run_model(out / own["graph"], **data)[0])
    assert own["quality"]["sqnr_db"] == pytest.approx(scored, abs=0.3)
    assert scored > manifest.quality.sqnr_db - 0.3
    weights = [
        node for node in Inspected(out / "model.int8.onnx").of_type("DequantizeLinear") if node.attribute
    ]
    assert len(weights) == sum(products.values())


@pytest.mark.parametrize(("weight", "x"), [(1, 1), (3e-5, 1), (1e-3, 3000), (30, 1e-3)])
def test_a_single_weight_scale_neither_overflows_nor_loses_quiet_channels(tmp_path, weight, x):
    w = np.float32(weight * np.logspace(0, -2, 32))[:, None, None, None] * np.ones((32, 64, 3, 3), "f")
    model = parse_model("g (float[N,64,3,3] x) => (float[N,32,1,1] y) { y = Conv(x, w) }", w=w)
    data = {"x": np.full((2, 64, 3, 3), x, "f")}
    _, out, (own,) = built(tmp_path, (model, data))
    standard, adapted = (run_in_numpy(out / name, **data)[0] for name in ("model.int8.onnx", own["graph"]))
    assert (own["graph"], adapted) == ("model.int8-fp16.rtx.onnx", pytest.approx(standard, rel=0.01))


def test_an_engine_is_called_int8_only_if_it_is(tmp_path):
    manifest, out, (own, _) = built(tmp_path, families.residual(), "t4", "rtx3080")
    assert [engine.precision for engine in manifest.engines] == ["fp16", "int8"]
    assert (own["graph"], own["kernels"]["products"]) == ("model.fp16.onnx", {"fp16": 4})
    assert not lacks(own["reason"], "int8", "0%")
    assert (manifest.quality.precision, (out / "model.int8.onnx").exists()) == ("int8", True)
    assert Inspected(out / "model.int8-fp16.rtx-sm75.onnx").of_type("QuantizeLinear") == []

    named, out, _ = built(tmp_path, families.residual(), "t4", "rtx3080", precision="int8")
    refused = named.engines[0].error
    assert (named.state, refused.code) == ("partial", "not_quantized_in_engine")
    assert not lacks(refused.message, "0%", "no INT8 convolution for sm75", "fp16")
    assert [path.parent.name for path in out.rglob("*.plan")] == ["sm86"]
    assert (out / "model.int8-fp16.onnx").exists()


def test_a_later_job_falls_back_on_the_fp16_graph_that_one_without_targets_wrote(tmp_path):
    model, data = families.residual()
    first, _ = calibrate(tmp_path, model, data)
    (engine,) = run_job(tmp_path, model=f"job://{first.job}", targets=["t4"])[0].engines
    assert (engine.precision, engine.details["graph"]) == ("fp16", "model.fp16.onnx")


@pytest.mark.parametrize(
    ("spec", "state", "precisions"),
    [
        ({"targets": ["rtx3080"]}, "succeeded", ["int8", "fp16"]),
        ({"targets": ["rtx3080"], "precision": "int8"}, "failed", ["int8"]),
        ({"targets": ["rtx3080"], "quality": {"min_sqnr_db": 11}}, "failed", ["int8"]),
        ({}, "failed", ["int8"]),
    ],
)
def test_only_a_default_target_takes_fp16_where_int8_misses_the_default_gate(
    tmp_path, spec, state, precisions
):
    x, w = normal(32, 32), normal(32, 32, seed=1)
    x[:, 0], w[0] = 3000, 0  # It takes the whole range, and is not used.
    model = parse_model("g (float[N,32] x) => (float[N,32] y) { y = MatMul(x, w) }", w=w)
    manifest, out = calibrate(tmp_path, model, {"x": x}, **spec)
    assert (manifest.state, list(manifest.quality_by_precision)) == (state, precisions)
    assert not (out / "model.int8.onnx").exists()
    if state == "succeeded":
        (engine,) = manifest.engines
        assert (engine.precision, manifest.quality.precision) == ("fp16", "fp16")
        assert "quality gate" in engine.details["reason"]


def test_a_default_target_takes_fp16_where_nothing_can_be_quantized(tmp_path):
    relu = parse_model("g (float[N,32] x) => (float[N,32] y) { y = Relu(x) }")
    (engine,) = built(tmp_path, (relu, {"x": normal(4, 32)}))[0].engines
    assert (engine.precision, "no layer" in engine.details["reason"]) == ("fp16", True)


def test_an_estimate_alone_only_warns(tmp_path):
    manifest, _, (own,) = built(tmp_path, families.residual())
    assert (manifest.engines[0].precision, own["speedup"]["value"] < 1) == ("int8", True)
    assert "slower_than_fp16" in codes(manifest)


def test_without_an_fp16_graph_the_engine_is_at_least_called_what_it_is(tmp_path):
    manifest, _, _ = built(tmp_path, families.residual(), precision="int8")
    manifest = manifest.replace(quality_by_precision={"int8": manifest.quality})  # As it once was.
    old, out = run_job(tmp_path, model=without_forms(tmp_path, manifest), targets=["t4"])
    details = old.engines[0].details
    assert (old.engines[0].precision, details["graph"]) == ("fp16", "model.int8-fp16.onnx")
    assert (len(details["not_quantized"]), details["speedup"]["value"] < 0.9) == (4, True)
    assert codes(old) >= {"not_quantized_in_engine", "slower_than_fp16"}
    job = Job(id=old.job, state="succeeded", created_at=old.created_at, deadline_at=old.created_at)
    for text in describe_result(job, old), (out / "report.html").read_text():
        assert not lacks(text, "4 in fp16", "MiB moved", "estimated", "c0_node")


@pytest.mark.parametrize("options", [{}, {"joint": True}, {"head": 64, "offset": 3}])
@pytest.mark.parametrize("method", ["max", "auto"])
def test_attention_fuses_in_int8(tmp_path, options, method):
    model, data = families.transformer(**options)
    profile = {"x0": {"min": [1, 24, data["x0"].shape[2]], "max": [256, 24, data["x0"].shape[2]]}}
    targets = "rtx3080", {"gpu": "rtx3080", "precision": "fp16"}
    manifest, out, (own, fp16) = built(tmp_path, (model, data), *targets, method=method, profiles=[profile])
    assert (set(own["kernels"]["products"]), fp16["kernels"]["attention"]) == ({"int8"}, {"fp16": 2})
    assert own["kernels"]["attention"] == {"int8": 2}
    assert own["kernels"]["mib_moved"] < fp16["kernels"]["mib_moved"]
    scored = sqnr_db(run_model(model, **data)[0], run_model(out / own["graph"], **data)[0])
    assert scored > manifest.quality.sqnr_db - 1


@pytest.mark.parametrize(
    ("options", "spec", "attention"),
    [
        ({"tails": 1}, {}, {"int8": 1, "fp16": 1}),
        ({}, {"keep_float": ["raw0_node"]}, {"int8": 1, "fp16": 1}),
        ({"head": 24}, {}, {"fp16": 2}),
        ({}, {"profiles": [{"x0": {"min": [1, 24, 128], "max": [2, 600, 128]}}]}, {"fp16": 2}),
        ({}, {"profiles": [{"x0": {"min": [1, 24, 128], "max": [2, 256, 128]}}]}, {"fp16": 2}),
    ],
)
def test_attention_stays_fp16_where_it_costs_much_or_would_not_fuse(tmp_path, options, spec, attention):
    manifest, _, (own,) = built(tmp_path, families.transformer(**options), **spec)
    assert own["kernels"]["attention"] == attention
    assert own.get("quality", {"sqnr_db": 150})["sqnr_db"] > manifest.quality.sqnr_db - 1


def test_a_form_that_misses_the_gate_is_not_built(tmp_path):
    first, _, (own,) = built(tmp_path, families.transformer(sharpness=(3, 3)))
    assert own["quality"]["sqnr_db"] < first.quality.sqnr_db - 0.02
    between = {"min_sqnr_db": (first.quality.sqnr_db + own["quality"]["sqnr_db"]) / 2}
    again = built(tmp_path, families.transformer(sharpness=(3, 3)), quality=between)[0]
    later = run_job(tmp_path, model=f"job://{first.job}", targets=["rtx3080"], quality=between)[0]
    for manifest in again, later:
        assert manifest.engines[0].details["graph"] == "model.int8-fp16.onnx"
        assert [file.path for file in manifest.files if "rtx" in file.path] == []


def test_a_later_job_builds_the_form_that_one_without_targets_wrote(tmp_path):
    model, data = families.residual()
    first, _ = calibrate(tmp_path, model, data)
    later, out = run_job(tmp_path, model=f"job://{first.job}", targets=["l4"])
    direct = built(tmp_path, (model, data), "l4")[2][0]
    details = later.engines[0].details
    assert (out / details["graph"]).exists()
    assert [details[key] for key in ("graph", "kernels", "speedup")] == [
        direct[key] for key in ("graph", "kernels", "speedup")
    ]


def test_auto_gives_each_target_its_fastest(tmp_path):
    manifest, _, details = built(tmp_path, families.residual(), "t4", precision="auto")
    assert (manifest.engines[0].precision, manifest.quality.precision) == ("fp16", "fp16")
    assert not lacks(details[0]["reason"], "int8", "0%")
    assert not codes(manifest) & {"slower_than_fp16", "not_quantized_in_engine"}

    manifest, _, details = built(
        tmp_path, wide_layers(), "t4", "rtx3080", "v100", precision="auto", **LARGE_BATCH
    )
    assert [engine.error.code if engine.error else engine.precision for engine in manifest.engines] == [
        "int8",
        "int8",
        "unsupported_target",
    ]
    assert all(1.05 < each["speedup"]["value"] < 2 for each in details[:2])


@pytest.mark.parametrize(("gate", "chosen"), [(10, "int4"), (25, "int8"), (45, "fp16")])
def test_auto_takes_only_what_passes_the_gate(tmp_path, gate, chosen):
    quality = {"min_sqnr_db": gate}
    manifest, _, _ = built(tmp_path, wide_layers(2048), "l4", precision="auto", quality=quality)
    later, _ = run_job(
        tmp_path, model=f"job://{manifest.job}", targets=["l4"], precision="auto", quality=quality
    )
    for each in manifest, later:
        assert (each.state, each.engines[0].precision) == ("succeeded", chosen)
        assert "fp8" in each.engines[0].details["reason"]


def test_auto_with_nothing_to_calibrate_on_or_to_quantize_gives_fp16(tmp_path):
    relu = parse_model("g (float[N,32] x) => (float[N,32] y) { y = Relu(x) }")
    data = write_shards(tmp_path / "data", {"x": normal(4, 32)})
    for spec, why in (
        ({"model": wide_layers()[0]}, "no calibration data"),
        ({"model": relu, "data": data}, "no layer"),
    ):
        (engine,) = run_job(tmp_path, targets=["l4"], precision="auto", **spec)[0].engines
        assert (engine.precision, why in engine.details["reason"]) == ("fp16", True)
    assert (
        refusal(tmp_path, model=relu, precision="auto", targets=[{"gpu": "t4", "precision": "int8"}]).code
        == "nothing_to_quantize"
    )


@pytest.mark.parametrize("precision", ["int8", "auto", None])
def test_a_target_that_misses_min_speedup_fails_alone(tmp_path, precision):
    targets = "a100", {"gpu": "rtx3080", "precision": "fp16"}
    manifest, out, _ = built(
        tmp_path, families.residual(), *targets, precision=precision, quality={"min_speedup": 1.1}
    )
    slow, exempt = manifest.engines
    assert (manifest.state, slow.error.code, exempt.state) == ("partial", "too_slow", "succeeded")
    assert not lacks(slow.error.message, "1.1", "estimated")
    assert ("option_ignored" in codes(manifest), (out / "engines/sm80").exists()) == (True, False)
    assert (
        built(tmp_path, wide_layers(), quality={"min_speedup": 1.05}, **LARGE_BATCH)[0].state == "succeeded"
    )


def test_a_log_that_cannot_be_read_gives_unknown_and_meets_no_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("calibrant_workers.engines.library.LOG_MARK", "Engine generation")
    manifest, _, (own,) = built(tmp_path, families.residual())
    assert (manifest.state, own["kernels"], own["speedup"]["value"]) == ("succeeded", "unknown", None)
    limited = built(tmp_path, families.residual(), quality={"min_speedup": 0.1})[0]
    assert limited.error.code == "gate_uncheckable"


@pytest.mark.parametrize("fault", ["refused", "unfused"])
def test_attention_that_the_builder_does_not_take_costs_none_of_the_rest_of_its_form(
    tmp_path, monkeypatch, fault
):
    build = contenders.build_engine

    def failing(library, model, *arguments, **options):
        if model.name == "model.int8-fp16.rtx.onnx":
            raise CalibrantError("build_failed", "a check failed")
        return build(library, model, *arguments, **options)

    if fault == "refused":
        monkeypatch.setattr(contenders, "build_engine", failing)
    else:
        monkeypatch.setattr("calibrant_workers.quantization.attention._HEAD_SIZES", (24,))
    manifest, _, (own,) = built(
        tmp_path, families.transformer(head=32 if fault == "refused" else 24, joint=True)
    )
    assert (own["graph"], own["kernels"]["attention"]) == (
        "model.int8-fp16.rtx-fp16-attention.onnx",
        {"fp16": 2},
    )
    assert (manifest.state, "graph_not_fused" in codes(manifest)) == ("succeeded", True)
