import numpy as np
import pytest

from calibrant_workers.quantization.thresholds import Thresholds
from calibrant_workers.search.mixed_precision import in_doubt, noisiest
from tests.support.models import normal, parse_model, run_model, sqnr_db
from tests.support.pipeline import InProcessJob, read_ranges, run_job
from tests.support.quantizing import Inspected, pictures, write_shards


def spiky_model(height=300):
    """A small layer reads one huge value in each row, in no fixed channel. Two large ones follow."""
    graph = """g (float[N,32] x) => (float[N,32] y) {
        top = Hardmax(x)  spike = Mul(top, height)  c = Add(x, spike)  fragile = MatMul(c, same)
        d = Clip(fragile, low, high)  e = MatMul(d, up)  y = MatMul(e, down) }"""
    bounds = {"height": np.float32(height), "low": np.float32(-3), "high": np.float32(3)}
    return parse_model(graph, same=np.eye(32, dtype="f"), up=normal(32, 256), down=normal(256, 32), **bounds)


@pytest.fixture
def data(tmp_path):
    return write_shards(tmp_path / "calib", lambda seed: {"x": normal(32, 32, seed=seed)})


@pytest.mark.parametrize("height", [60, 3000])  # Above the default gate, and below it.
def test_a_small_layer_that_makes_most_of_the_noise_stays_in_fp16_unasked(tmp_path, data, height):
    manifest, out = run_job(tmp_path, model=spiky_model(height), data=data)
    assert Inspected(out / "model.int8-fp16.onnx").reads_quantized("fragile_node") == [False, False]
    assert (manifest.quality.quantized_share, manifest.quality.sqnr_db > 33) == (round(16 / 17, 4), True)
    assert "of the noise for 5.9% of the multiply-adds" in (out / "report.html").read_text()


@pytest.mark.parametrize(
    "spec", [{"quality": {"min_quantized_share": 0.95}}, {"method": "max", "quality": {"min_sqnr_db": 10}}]
)
def test_none_stays_under_a_higher_share_or_a_named_method(tmp_path, data, spec):
    assert run_job(tmp_path, model=spiky_model(60), data=data, **spec)[0].quality.quantized_share == 1


def test_a_quiet_model_is_not_ranked(tmp_path, data):
    job = InProcessJob(tmp_path, model=spiky_model(0), data=data)
    assert (job.finish()[0].quality.quantized_share, "sensitivity" in job.steps) == (1, False)


def test_the_layers_with_most_noise_for_their_work_go_first():
    sensitivity = {"large": 10, "small": 15, "middling": 15, "second": 20, "harmless": 60, "rest": 20}
    shares = {"large": 0.3, "small": 0.01, "middling": 0.08, "second": 0.015, "harmless": 1e-4, "rest": 0.5}
    assert list(noisiest(sensitivity, shares, 0.1)) == ["small", "second"]
    assert list(noisiest(sensitivity, shares, 0.11)) == ["small", "second", "middling"]


def test_only_layers_that_may_be_spared_contend():
    sensitivity = {"large": 10, "harmless": 60} | {f"small {n}": 15 + n for n in range(9)}
    shares = dict.fromkeys(sensitivity, 0.04) | {"large": 0.6, "harmless": 1e-9}
    assert in_doubt(sensitivity, shares, 0.1) == [f"small {n}" for n in range(7)]


def test_contenders_are_ranked_again_on_more_samples(tmp_path, data, monkeypatch):
    monkeypatch.setattr(Thresholds, "ranking_multiply_adds", 10 * 17 * 32 * 32)
    job = InProcessJob(tmp_path, model=spiky_model(60), data=data)
    assert (job.finish()[0].quality.quantized_share, job.steps.count("sensitivity")) == (round(16 / 17, 4), 2)


def test_noise_that_is_spread_evenly_spares_nothing():
    assert noisiest(dict.fromkeys(range(40), 35), dict.fromkeys(range(40), 0.025), 0.1) == {}


def test_a_convolution_answers_for_the_pair_of_the_skip_that_it_takes_in(tmp_path):
    graph = """g (float[N,16,8,8] x) => (float[N,16,8,8] y) {
        top = Hardmax<axis=1>(x)  spike = Mul(top, height)  skip = Add(x, spike)
        innocent = Conv(x, w0)  sum = Add(innocent, skip)  d = Clip(sum, low, high)
        e = Conv(d, up)  y = Conv(e, down) }"""
    bounds = {"height": np.float32(100), "low": np.float32(-3), "high": np.float32(3)}
    weights = {"w0": normal(16, 16, 1, 1, scale=0.1), "up": normal(128, 16, 1, 1)}
    model = parse_model(graph, down=normal(16, 128, 1, 1), **weights, **bounds)
    data = write_shards(tmp_path / "calib", lambda seed: {"x": normal(8, 16, 8, 8, seed=seed)})
    manifest, out = run_job(tmp_path, model=model, data=data)
    assert Inspected(out / "model.int8-fp16.onnx").reads_quantized("sum_node") == [False, False]
    assert (manifest.quality.quantized_share, manifest.quality.sqnr_db > 33) == (round(16 / 17, 4), True)


def test_uneven_channels_are_smoothed_although_a_sum_reads_them_too(tmp_path):
    graph = """g (float[N,16,8,8] x) => (float[N,16,8,8] y) {
        a = Conv(x, w0)  h = HardSwish(a)  d = Conv<pads=[1,1,1,1], group=16>(h, w1)  r = Tanh(d)
        p = Conv(r, w2)  sum = Add(p, h)  s = Tanh(sum)  y = Conv(s, w3) }"""
    gains = np.float32([300] + [1] * 15).reshape(16, 1, 1, 1)
    squares = {f"w{n}": normal(16, 16, 1, 1, seed=n, scale=0.2) for n in (0, 2, 3)}
    squares["w3"][:, 0] = 0
    model = parse_model(graph, **squares | {"w0": squares["w0"] * gains}, w1=normal(16, 1, 3, 3) / gains)
    manifest, out = run_job(tmp_path, model=model, data=write_shards(tmp_path / "calib", pictures))
    assert (read_ranges(out)["h"]["smoothing"]["folded"], manifest.quality.quantized_share) == (False, 1)
    assert sqnr_db(*(run_model(each, **pictures(77))[0] for each in (model, out / "model.int8.onnx"))) > 27
