import numpy as np

from calibrant_workers.quantization.algorithms.refitting import _best_change
from calibrant_workers.search.refit import after_the_noisiest
from tests.support.models import normal, parse_model, run_model, sqnr_db
from tests.support.pipeline import InProcessJob, run_job
from tests.support.quantizing import Inspected, write_shards


def filter_bank():
    """64 channels carry 16 dimensions, and the layer that reads them has most of its weight in the others."""
    graph = """g (float[N,16,1] x) => (float[N,16,1] y) {
        bank = Conv(x, filters)  h = Clip(bank, low, high)  mixed = Conv(h, mix)  t = Tanh(mixed)
        y = Conv(t, down) }"""
    filters, mix = normal(16, 64), normal(64, 256, seed=1)
    used = np.linalg.pinv(filters) @ filters @ mix
    mix = np.float32(mix - 0.98 * used) / 4
    bounds = {"low": np.float32(-99), "high": np.float32(99)}
    weights = {"filters": filters, "mix": mix, "down": normal(256, 16, seed=2)}
    return parse_model(graph, **{name: each.T[..., None].copy() for name, each in weights.items()}, **bounds)


def rows(seed):
    return {"x": normal(64, 16, 1, seed=seed)}


def test_a_layer_is_refitted_to_what_it_is_fed(tmp_path):
    model, data = filter_bank(), write_shards(tmp_path / "calib", rows)
    spec = {"model": model, "data": data, "quality": {"min_sqnr_db": 0}}
    job = InProcessJob(tmp_path, **spec)
    _, out = job.finish()
    _, plain = run_job(tmp_path / "plain", **spec, search={"max_candidates": 2})
    wanted, refitted, tuned = (
        run_model(each, **rows(77))[0] for each in (model, out / "model.int8.onnx", plain / "model.int8.onnx")
    )
    assert ("refit" in job.steps, "refitted" in (out / "report.html").read_text()) == (True, True)
    assert sqnr_db(wanted, refitted) > sqnr_db(wanted, tuned) + 8


def test_a_fit_to_chance_is_refused_and_pruned_weights_stay_zero():
    codes, is_free = normal(1, 256, 16, scale=30), normal(1, 8, 16, seed=1) > -1
    assert _best_change(codes, normal(1, 256, 8, seed=2), is_free) is None

    change = _best_change(codes, codes @ normal(1, 16, 8, seed=3), is_free)
    assert np.array_equal(change != 0, is_free)


def test_only_the_noisiest_layers_and_their_followers_are_tried():
    layers = list("abcdefgh")
    assert after_the_noisiest(layers, dict.fromkeys(layers, 40) | {"b": 20, "spared": 0}) == ["b", "c", "d"]
    assert after_the_noisiest(layers, dict.fromkeys(layers, 30)) == []


def test_a_centred_convolution_keeps_a_bias_in_fp32_that_is_far_above_its_results(tmp_path):
    graph = "g (float[N,256,64] x) => (float[N,32,64] y) { h = Abs(x)  y = Conv(h, w) }"
    gains = np.geomspace(1, 30, 256, dtype=np.float32)[:, None]
    model = parse_model(graph, w=abs(normal(32, 256, 1)) / gains)

    def sparse(seed):
        is_on = normal(8, 256, 64, seed=seed + 100) > 2
        return {"x": np.tanh(normal(8, 256, 64, seed=seed)) * gains * is_on}

    manifest, out = run_job(tmp_path, model=model, data=write_shards(tmp_path / "calib", sparse))
    assert "its input is centred" in (out / "report.html").read_text()
    assert Inspected(out / "model.int8-fp16.onnx").reads_quantized("y_node") == [True, True, False]
    assert manifest.quality.sqnr_db > 45
