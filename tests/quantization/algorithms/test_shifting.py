import numpy as np
import onnx_ir as ir
import pytest

from calibrant_workers.quantization.algorithms.regions import find_regions
from calibrant_workers.quantization.algorithms.shifting import fit_bias_to_fp16
from calibrant_workers.quantization.algorithms.smoothing import Rescaling, smooth
from calibrant_workers.quantization.grids import INT8, round_to_nearest
from calibrant_workers.quantization.placement import place
from calibrant_workers.quantization.rewriter import nodes_by_name
from tests.support.models import normal, parse_model, run_model, sqnr_db
from tests.support.pipeline import read_ranges, run_job
from tests.support.quantizing import Inspected, normalized, pictures, write_shards

WEIGHTS = {f"w{n}": normal(16, 16, 1, 1, seed=n, scale=0.3) for n in range(4)} | {
    "wide": normal(16, 16, 3, 3, scale=0.1),
    "halves": normal(16, 8, 1, 1),
    "matrix": normal(8, 8),
    "bias": normal(16),
    "row": normal(8),
}
BLOCK = """a = Conv(x, w0, bias)  r = Relu(a)  b = Conv(r, w1)  s = Relu(b)  c = Conv(s, w2)
    sum = Add(c, r)  t = Relu(sum)  y = Conv(t, w3)"""
CASES = {
    "residual block": (BLOCK, {"r", "s", "t"}),
    "pool": (
        "a = Conv(x, w0)  r = Relu(a)  p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(r)  y = Conv(p, w1)",
        set(),
    ),
    "groups": ("a = Conv(x, w0)  r = Relu(a)  y = Conv<group=2>(r, halves)", {"r"}),
    "no padding": ("a = Conv(x, w0)  r = Relu(a)  y = Conv(r, wide)", {"r"}),
    "products": ("a = MatMul(x, matrix)  b = Add(row, a)  r = Relu(b)  y = MatMul(r, other)", {"r"}),
    "padding": ("a = Conv(x, w0)  r = Relu(a)  y = Conv<pads=[0,1,0,1]>(r, wide)", set()),
    "same padding": ('a = Conv(x, w0)  r = Relu(a)  y = Conv<auto_pad="SAME_UPPER">(r, wide)', set()),
    "no bias before": ("a = MatMul(x, matrix)  r = Relu(a)  y = MatMul(r, other)", set()),
    "leaky": ("a = Conv(x, w0)  r = LeakyRelu(a)  y = Conv(r, w1)", set()),
    "read before the ReLU": (
        "a = Conv(x, w0)  r = Relu(a)  b = Conv(r, w1)  s = Add(b, a)  y = Conv(s, w2)",
        set(),
    ),
}


def network(body):
    weights = WEIGHTS | {"other": normal(8, 8, seed=1)}
    graph = f"g (float[N,16,8,8] x) => (float[N,16,H,W] y) {{ {body} }}"
    return parse_model(
        graph, **{name: each for name, each in weights.items() if f"{name})" in body or f"{name}," in body}
    )


@pytest.mark.parametrize("case", CASES)
def test_only_what_can_be_given_back_is_shifted_and_the_results_stay(case):
    body, expected = CASES[case]
    model = normalized(network(body))
    regions = [each for each in find_regions(model, place(model)) if each.shiftable]
    rescalings = {
        each.name: Rescaling(
            np.exp(normal(each.channels)), shifts={name: 1.5 + n for n, name in enumerate(each.shiftable)}
        )
        for each in regions
    }
    count = len(model.graph)

    smooth(model, regions, rescalings)

    assert {name for each in regions for name in each.shiftable} == expected
    assert len(model.graph) == count + (case == "products")  # Its last product had no bias.
    assert sqnr_db(*(run_model(each, **pictures(0))[0] for each in (network(body), ir.to_proto(model)))) > 100


def test_a_relu_uses_all_the_levels_and_leaves_no_node(tmp_path):
    data = write_shards(tmp_path / "calib", pictures)
    manifest, out = run_job(tmp_path, model=network(BLOCK), data=data, targets=["rtx3080"])
    plain, _ = run_job(tmp_path, model=network(BLOCK), data=data, method="max")

    assert manifest.quality.sqnr_db > plain.quality.sqnr_db + 3
    assert manifest.engines[0].details["kernels"]["products"] == {"int8": 4}
    for name in ("model.int8.onnx", "model.int8-fp16.onnx"):
        graph = Inspected(out / name)
        assert graph.of_type("Relu") == graph.of_type("Clip") == []
        assert not any(graph.constants[node.input[2]].any() for node in graph.of_type("QuantizeLinear"))
    for entry in map(read_ranges(out).get, "rst"):
        assert entry["smoothing"]["shift"] == 128 * entry["scale"]


def test_a_layer_kept_in_float_still_reads_a_clipped_tensor(tmp_path):
    data, new = write_shards(tmp_path / "calib", pictures), pictures(77)
    _, out = run_job(tmp_path, model=network(BLOCK), data=data, keep_float=["b"])
    assert sqnr_db(*(run_model(each, **new)[0] for each in (network(BLOCK), out / "model.int8.onnx"))) > 33


def test_a_large_bias_fits_fp16_at_the_price_of_a_few_weights():
    weight = normal(32, 256) - 0.3
    weight[:, ::4] = 0
    graph = "g (float[N,256] x) => (float[N,32] y) { y = Gemm<transB=1>(x, w) }"
    model = normalized(parse_model(graph, w=weight))
    (layer,) = place(model).layers
    before = round_to_nearest(layer, nodes_by_name(model)[layer.name], INT8)
    mean = np.linspace(-128, -100, 256, dtype=np.float32)[None]
    bias = 128 * weight.sum(1)

    after, change = fit_bias_to_fp16(layer, before, mean, bias)

    moved = (after.codes.astype(int) - before.codes) @ mean[0] * before.scales
    assert np.array_equal(np.float16(bias + change), bias + change)
    assert np.all(abs(moved + change) <= 64.1 * before.scales)
    assert abs(change).max() > 64.1 * before.scales.max()
    assert np.array_equal(after.codes[:, 16:], before.codes[:, 16:])
    assert not after.codes[:, ::4].any()


def test_a_convolution_whose_bare_sum_is_mostly_offset_keeps_its_scales_for_tensorrt_rtx(tmp_path):
    graph = """g (float[N,16,8,8] x) => (float[N,16,8,8] y) {
        a = Conv(x, wide, rare)  r = Relu(a)  y = Conv(r, leaning) }"""
    weights = {
        "wide": normal(1024, 16, 1, 1, scale=0.25),
        "rare": np.full(1024, -2, np.float32),
        "leaning": (normal(16, 1024, 1, 1, seed=1) - 2) / 32,
    }
    data = write_shards(tmp_path / "calib", pictures)
    manifest, out = run_job(tmp_path, model=parse_model(graph, **weights), data=data, targets=["rtx3080"])

    (engine,) = manifest.engines
    variant = Inspected(out / engine.details["graph"])
    scales = [
        each.input[1] for each in variant.of_type("DequantizeLinear") if each.input[0] in variant.constants
    ]
    assert [variant.constants[name].size for name in scales] == [1, 16]
    assert engine.details["kernels"]["products"] == {"int8": 2}
    assert engine.details["quality"]["sqnr_db"] > manifest.quality.sqnr_db - 0.5
