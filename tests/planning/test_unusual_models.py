"""Recurrent, pruned, already quantized and plugin models, and decoders, each through a whole job."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from calibrant.artifacts.figures import engine_facts
from tests.support.models import conv_model, normal, parse_model, run_model, sqnr_db
from tests.support.pipeline import calibrate, refusal, run_job, write_shards

BOTH = {"targets": ["t4", "rtx3080"], "runtime": "tensorrt-rtx"}
DENSE = {name: normal(32, 32, seed=seed, scale=32**-0.5) for seed, name in enumerate(["w1", "w2"])}
TOKENS = [{"x": normal(4, length, 32, seed=length)} for length in (9, 12, 16)]


def profile(manifest):
    return manifest.engines[0].details["profiles"][0]


def warnings(manifest):
    return {each.code for each in manifest.warnings}


def test_an_lstm_with_lengths_and_a_state_builds_for_both_gpus_and_counts_as_float(tmp_path):
    model = parse_model(
        """g (float[N,T,32] x, int32[N] lengths, float[2,N,16] h0) => (float[T,2,N,16] y) {
            p = MatMul(x, w1)  t = Transpose<perm=[1,0,2]>(p)
            y = LSTM<hidden_size=16, direction="bidirectional">(t, w, r, "", lengths, h0) }""",
        w1=DENSE["w1"],
        w=normal(2, 64, 32, scale=0.2),
        r=normal(2, 64, 16, scale=0.1),
    )
    shards = [each | {"lengths": np.int32([9, 2, 5, 7]), "h0": normal(2, 4, 16)} for each in TOKENS]
    manifest, _ = calibrate(tmp_path, model, *shards, **BOTH)
    assert manifest.state == "succeeded"
    assert profile(manifest)["h0"]["min"] == [2, 1, 16]
    assert manifest.quality.quantized_share == pytest.approx(32 * 32 / (32 * 32 + 2 * 64 * 49), abs=1e-4)


def with_own_pairs(factor=1):
    graph = """g (float[N,T,32] x) => (float[N,T,32] y) {
        r = Relu(x)  q = QuantizeLinear(r, step, zero)  a = DequantizeLinear(q, step, zero)
        c = QuantizeLinear<axis=0>(w1, steps, zeros)  d = DequantizeLinear<axis=0>(c, steps, zeros)
        b = Transpose(d)  h = MatMul(a, b)
        k = Transpose<perm=[0,2,1]>(h)  s = MatMul(h, k)  p = Softmax(s)  y = MatMul(p, h) }"""
    scales = {"step": np.float32(4 * factor / 127), "steps": abs(DENSE["w1"]).max(1) / 127}
    return parse_model(graph, w1=DENSE["w1"], zero=np.int8(0), zeros=np.zeros(32, "i1"), **scales)


def test_the_rest_of_a_model_with_its_own_pairs_turns_to_fp16(tmp_path):
    manifest, out = calibrate(tmp_path, model := with_own_pairs(), *TOKENS, **BOTH)
    assert manifest.state == "succeeded"
    assert [each.details["kernels"]["products"] for each in manifest.engines] == [{"int8": 1}] * 2
    assert 35 < manifest.quality.sqnr_db < 80
    assert sqnr_db(run_model(model, **TOKENS[0])[0], run_model(out / "model.int8.onnx", **TOKENS[0])[0]) > 100


@pytest.mark.parametrize("factor", [1e5, 1e-7])
def test_a_layer_whose_scales_fp16_cannot_hold_stays_fp32_with_no_data_too(tmp_path, factor):
    manifest, _ = run_job(tmp_path, model=with_own_pairs(factor))
    assert manifest.provenance["fp32_products"] == {"int8": ["h_node"]}


def test_it_is_built_as_it_came_if_fp16_misses_the_gate(tmp_path):
    manifest, out = calibrate(tmp_path, with_own_pairs(), *TOKENS, quality={"min_sqnr_db": 90})
    assert manifest.state == "succeeded"
    assert (out / "model.int8-fp16.onnx").read_bytes() == (out / "model.int8.onnx").read_bytes()


@pytest.mark.parametrize("is_pruned", [True, False])
def test_pruned_weights_stay_zero_and_the_builder_is_told(tmp_path, is_pruned):
    kept = np.random.default_rng(0).permuted(np.broadcast_to([[[1], [1], [0], [0]]], (8, 4, 32)), axis=1)
    weight = np.float32(DENSE["w1"] * kept.reshape(32, 32) ** is_pruned)
    model = parse_model("g (float[N,T,32] x) => (float[N,T,32] y) { y = MatMul(x, w) }", w=weight)
    correlated = normal(64, 16, 4) @ normal(4, 32, seed=1) + normal(64, 16, 32, seed=2, scale=0.1)
    manifest, out = calibrate(tmp_path, model, {"x": correlated}, method="auto", targets=["rtx3080"])
    constants = map(numpy_helper.to_array, onnx.load(out / "model.int8-fp16.onnx").graph.initializer)
    (codes,) = (each for each in constants if each.ndim == 2)
    assert "tuned" in manifest.quality.method
    assert not codes[weight == 0].any()
    assert manifest.engines[0].details.get("sparse_weights", False) == is_pruned


@pytest.mark.parametrize("options", [{"method": "auto"}, {"observe": "all"}, {"precision": "fp16"}])
def test_what_comes_before_a_plugin_is_calibrated_and_gated(tmp_path, options):
    model = parse_model(
        """g (float[N,T,32] x) => (float[N,T,32] y, int32[N,1] count) {
            a = MatMul(x, w1)  s = Sigmoid(a)
            boxes, count = EfficientNMS_TRT(a, s)  y = MatMul(boxes, w2) }""",
        **DENSE,
    )
    model.graph.node[2].domain = "TRT"
    model.opset_import.append(helper.make_opsetid("TRT", 1))
    manifest, out = calibrate(tmp_path, model, *TOKENS, runtime="tensorrt", **options)
    built = onnx.load(next(out.glob("model.*fp16.onnx"))).graph
    assert (manifest.state, manifest.quality.passed) == ("succeeded", True)
    assert list(manifest.quality.outputs) == ["boxes_node/input_0", "boxes_node/input_1"]
    assert manifest.quality.quantized_layers == (0 if "precision" in options else 1)
    assert "measured_up_to_plugin" in warnings(manifest)
    assert "EfficientNMS_TRT" in [node.op_type for node in built.node]
    assert [each.name for each in built.output] == ["y", "count"]


def test_a_model_from_onnx_runtimes_optimiser_is_refused_with_advice(tmp_path):
    model = conv_model()
    model.graph.node[0].op_type, model.graph.node[0].domain = "FusedConv", "com.microsoft"
    model.graph.node[0].attribute.append(helper.make_attribute("activation", "Relu"))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    data = write_shards(tmp_path / "data", {"x": normal(4, 16, 8, 8)})
    error = refusal(tmp_path, model=model, data=data, **BOTH)
    assert (error.code, "c1_node" in error.message, "unoptimised" in error.message) == (
        "unsupported_model",
        True,
        True,
    )


def test_a_large_weight_that_the_graph_makes_is_quantized(tmp_path):
    graph = """g (float[N,T,32] x) => (float[N,T,4096] y) {
        grown = Expand(row, shape)  w = Mul(grown, column)  y = MatMul(x, w) }"""
    model = parse_model(graph, row=normal(4096), column=normal(32, 1), shape=np.int64([32, 4096]))
    assert calibrate(tmp_path, model, *TOKENS)[0].quality.quantized_layers == 1


def test_every_shape_of_a_decoders_default_profile_runs(tmp_path):
    model = parse_model(
        """g (float[N,T,32] x, float[N,P,32] past, float[N,total,1] mask) => (float[N,total,32] y) {
            k = MatMul(x, w1)  present = Concat<axis=1>(past, k)  y = Mul(present, mask) }""",
        **DENSE,
    )
    shards = [
        {"x": normal(4, new, 32), "past": normal(4, old, 32), "mask": np.ones((4, new + old, 1), "f")}
        for new, old in [(8, 0), (2, 8), (12, 0), (2, 12)]
    ]
    manifest, _ = calibrate(tmp_path, model, *shards, **BOTH)
    assert manifest.state == "succeeded"
    assert profile(manifest)["mask"] == {"min": [1, 2, 1], "opt": [4, 24, 1], "max": [4, 24, 1]}


@pytest.mark.parametrize(
    ("last", "least"),
    [
        ("Relu(a)", 1),
        ("Gather<axis=1>(a, fifth)", 5),
        ("Add(a, positions)", 9),
        ("MaxPool<kernel_shape=[4], strides=[4]>(t)", 4),
    ],
)
def test_a_length_starts_at_the_least_that_the_model_can_run(tmp_path, last, least):
    graph = f"""g (float[N,T,32] x) => (float[N,?,?] y) {{
        a = MatMul(x, w1)  t = Transpose<perm=[0,2,1]>(a)  y = {last} }}"""
    model = parse_model(graph, fifth=np.int64([4]), positions=normal(9, 32), **DENSE)
    manifest, _ = calibrate(tmp_path, model, TOKENS[0], targets=["rtx3080"])
    assert f"takes x 1x{least}x32 to 4x9x32" in engine_facts(manifest.engines[0])


def test_a_cache_alone_serves_a_model_with_a_dynamic_length(tmp_path):
    model = parse_model("g (float[N,T,32] x) => (float[N,T,32] y) { y = MatMul(x, w1) }", **DENSE)
    _, out = calibrate(tmp_path, model, *TOKENS, exports=["trt-cache"])
    assert run_job(tmp_path, model=model, calib=out / "calibration.cache")[0].state == "succeeded"


def test_rounding_to_bfloat16_is_no_fault_of_a_conversion(tmp_path):
    graph = """g (float[N,T,32] x) => (float[N,T,32] y) {
        a = Cast<to=16>(x)  b = Cast<to=1>(a)  y = MatMul(b, w1) }"""
    manifest, _ = calibrate(tmp_path, parse_model(graph, 21, **DENSE), *TOKENS)
    assert manifest.provenance["conversion"]["sqnr_db"] > 100
