"""What TensorRT-RTX really compiles of INT4 graphs, and when `auto` takes them."""

import numpy as np
import pytest

from calibrant_workers.engines.kernels import Kernel, Tensor
from calibrant_workers.engines.roofline import multiply_adds
from tests.support.decoders import decoder, tokens
from tests.support.models import normal, parse_model
from tests.support.pipeline import InProcessJob, calibrate, run_job, write_shards


def profile(*opt):
    return {"profiles": [{"ids": {"min": [1, 1], "opt": opt, "max": [32, 128]}}], "targets": ["rtx3080"]}


def test_every_matrix_fuses_and_a_later_job_builds_the_same(tmp_path):
    model = decoder(width=576, inner=1000, words=2001)
    manifest, _ = calibrate(tmp_path, model, tokens(0), precision="int4", **profile(1, 1))
    later, _ = run_job(tmp_path, model=f"job://{manifest.job}", precision="int4", targets=["l4"])
    for (engine,) in (manifest.engines, later.engines):
        details = engine.details  # Two matrices with one input make one kernel.
        assert (engine.precision, details["graph"]) == ("int4", "model.int4-fp16.onnx")
        assert (details["kernels"]["products"], details.get("not_quantized")) == (
            {"int4": 4, "fp16": 1},
            None,
        )
        assert details["kernels"]["mib_moved"] <= 5  # FP16 moves 11, with the embedding table.
        assert (details["speedup"]["basis"], details["speedup"]["value"] > 1) == ("estimated", True)


def test_the_matrix_after_attention_fuses(tmp_path):
    graph = """g (float[N,T,256] x) => (float[N,T,256] y) { a = Reshape(x, heads)
        q = Transpose<perm=[0,2,1,3]>(a)  k = Transpose<perm=[0,2,3,1]>(a)  s = MatMul(q, k)  p = Softmax(s)
        c = MatMul(p, q)  t = Transpose<perm=[0,2,1,3]>(c)  r = Reshape(t, merged)  y = MatMul(r, w) }"""
    shapes = {"heads": np.int64([0, 0, 4, 64]), "merged": np.int64([0, 0, 256])}
    model, x = parse_model(graph, w=normal(256, 256), **shapes), normal(8, 32, 256, scale=0.3)
    spec = {"precision": "int4", "targets": ["rtx3080"], "quality": {"min_sqnr_db": 18}}
    details = calibrate(tmp_path, model, {"x": x}, **spec)[0].engines[0].details
    assert (details["kernels"]["products"], details.get("not_quantized")) == ({"int4": 1}, None)


@pytest.mark.parametrize("words", [20_000, 20_001])
def test_the_engine_holds_a_tied_matrix_once(tmp_path, words):
    model = decoder(depth=3, words=words, tied=True)
    manifest, _ = calibrate(tmp_path, model, tokens(0, words), precision="int4", **profile(1, 1))
    assert (manifest.state, manifest.quality.sqnr_db > 20) == ("succeeded", True)
    assert manifest.engines[0].details["size"] < 1.2 * 2 * 20_000 * 192


@pytest.mark.parametrize(("opt", "is_weighed"), [((1, 1), True), ((32, 128), False)])
def test_auto_searches_for_int4_only_where_reading_the_weights_takes_the_time(tmp_path, opt, is_weighed):
    data = write_shards(tmp_path / "data", tokens(0))
    spec = {"precision": "auto", "method": "max", "quality": {"min_sqnr_db": 5}, **profile(*opt)}
    manifest, _ = InProcessJob(tmp_path, model=decoder(1024, 2048, depth=1), data=data, **spec).finish()
    (engine,) = manifest.engines
    assert ("int4" in manifest.quality_by_precision, engine.precision == "int4") == (is_weighed, is_weighed)
    assert ("int4: at the profile's opt shapes" in engine.details["reason"]) != is_weighed


def test_a_matrix_at_one_token_is_not_taken_for_a_convolution():
    weights = [Tensor((1, 576, 1024), "int4"), Tensor((1, 9, 1024), "fp16")]
    kernel = Kernel("product", [Tensor((1, 1, 576), "fp16")], weights, [Tensor((1, 1, 1024), "fp16")], [])
    assert (kernel.dtype, multiply_adds(kernel)) == ("int4", 576 * 1024)


def test_attention_that_appends_to_its_caches_is_counted_by_its_new_token():
    past, present = (Tensor((1, 4, length, 40), "fp32") for length in (128, 129))
    new, result = Tensor((1, 1, 160), "fp16"), Tensor((4, 1, 40), "fp16")
    kernel = Kernel("attention", [past, past, new, new, new], [], [present, present, result], [])
    assert multiply_adds(kernel) == 2 * 160 * 129
