"""Placement for the builders that cannot be run here: classic TensorRT's patterns, and FP8's kernels."""

import numpy as np
import pytest

from tests.support import families
from tests.support.models import normal, parse_model
from tests.support.pipeline import calibrate
from tests.support.quantizing import Inspected

CLASSIC = "model.int8-fp16.tensorrt.onnx"


@pytest.mark.parametrize(
    ("family", "nodes"), [(families.silu, ["sum_node"]), (families.depthwise, ["pool_node", "excited_node"])]
)
def test_classic_tensorrt_gets_pairs_between_its_convolutions(tmp_path, family, nodes):
    model, data = family()
    manifest, out = calibrate(tmp_path, model, data, runtime="tensorrt")
    standard, classic = Inspected(out / "model.int8-fp16.onnx"), Inspected(out / CLASSIC)
    assert [any(standard.reads_quantized(name)) for name in nodes] == [False] * len(nodes)
    assert [all(classic.reads_quantized(name)) for name in nodes] == [True] * len(nodes)
    assert manifest.provenance["forms"]["int8"]["tensorrt"]["quality"]["passed"]


@pytest.mark.parametrize(("other", "is_dropped"), [(300, True), (0.001, False)])
def test_classic_tensorrt_gets_no_mul_after_silu_unless_it_gains_much(tmp_path, other, is_dropped):
    graph = """g (float[N,32,8,8] x) => (float[N,32,8,8] y) {
        c = Conv(x, w0)  s = Sigmoid(c)  a = Mul(c, s)  d = Conv(a, w1)
        far = Conv(x, w2)  y = Add(d, far) }"""
    loud = np.float32(np.logspace(0, 2, 32))[:, None, None, None]
    w0, w1 = normal(32, 32, 1, 1) * loud, normal(32, 32, 1, 1, seed=1) / loud.swapaxes(0, 1)
    # The noise of a loud layer beside it hides most of what the smoothing gains.
    model = parse_model(graph, w0=w0, w1=w1, w2=normal(32, 32, 1, 1, seed=2, scale=other))
    _, out = calibrate(tmp_path, model, {"x": normal(64, 32, 8, 8)}, runtime="tensorrt", method="auto")

    def smooths(name):
        return any("smoothed" in node.name for node in Inspected(out / name).of_type("Mul"))

    assert smooths("model.int8-fp16.onnx")
    assert ((out / CLASSIC).exists() and not smooths(CLASSIC)) == is_dropped


def test_fp8_goes_only_where_tensorrt_has_a_kernel(tmp_path):
    graph = """g (float[N,16,16,16] x) => (float[N,32,H,W] y) {
        few = Conv(x, w0)  grouped = Conv<group=2>(few, w1)  large = Conv(grouped, w2)
        up = ConvTranspose(large, w3)  y = Conv(up, w4) }"""
    shapes = (32, 16, 1, 1), (32, 16, 3, 3), (32, 32, 6, 6), (32, 32, 2, 2), (32, 32, 5, 5)
    model = parse_model(graph, **{f"w{n}": normal(*shape, scale=0.05) for n, shape in enumerate(shapes)})
    manifest, out = calibrate(tmp_path, model, {"x": normal(4, 16, 16, 16)}, precision="fp8", targets=["l4"])
    written = Inspected(out / "model.fp8.onnx")
    products = [*written.of_type("Conv"), *written.of_type("ConvTranspose")]
    assert [node.name for node in products if any(written.reads_quantized(node.name))] == ["y_node"]
    assert manifest.engines[0].details["kernels"]["products"] == {"fp16": 4, "fp8": 1}
