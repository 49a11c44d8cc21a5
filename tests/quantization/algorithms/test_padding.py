import numpy as np
import onnx_ir as ir
import pytest

from calibrant_workers.quantization.algorithms.regions import find_regions
from calibrant_workers.quantization.algorithms.smoothing import Rescaling, smooth
from calibrant_workers.quantization.baseline import to_baseline
from calibrant_workers.quantization.placement import place
from calibrant_workers.quantization.thresholds import Thresholds
from tests.support.models import normal, parse_model, run_model, sqnr_db
from tests.support.pipeline import read_ranges, run_job
from tests.support.quantizing import Inspected, normalized, pictures, write_shards

WEIGHTS = {"wide": normal(16, 16, 3, 3, scale=0.1), "each": normal(16, 1, 3, 3), "w1": normal(16, 16, 1, 1)}
WEIGHTS["w2"] = normal(16, 16, 1, 1, seed=2)
CASES = {
    "all round": ("y = Conv<pads=[1,1,1,1]>(r, wide)", True),
    "uneven": ("y = Conv<pads=[0,2,1,3], strides=[2,1], dilations=[1,2]>(r, wide)", True),
    "pool": ("p = MaxPool<kernel_shape=[2,2]>(r)  y = Conv<pads=[1,1,1,1]>(p, wide)", True),
    "by the input's size": ('y = Conv<auto_pad="SAME_UPPER">(r, wide)', False),
    "depthwise": ("y = Conv<pads=[1,1,1,1], group=16>(r, each)", False),
    "two readers": ("b = Conv<pads=[1,1,1,1]>(r, wide)  s = Add(b, r)  y = Conv(s, w1)", False),
}


def network(rest):
    graph = f"g (float[N,16,8,8] x) => (float[N,16,H,W] y) {{ a = Conv(x, w0)  r = Relu(a)  {rest} }}"
    used = {name: each for name, each in WEIGHTS.items() if f"{name})" in rest}
    return parse_model(graph, w0=normal(16, 16, 1, 1, seed=1), **used)


@pytest.mark.parametrize("case", CASES)
def test_a_pad_makes_a_shift_before_padding_exact(case):
    rest, is_paddable = CASES[case]
    model = normalized(network(rest))
    regions = [each for each in find_regions(model, place(model)) if each.paddable]
    divisors = np.exp(normal(16))

    smooth(model, regions, {r.name: Rescaling(divisors, shifts={r.paddable[0].input: 1.5}) for r in regions})

    assert [node.op_type for node in model.graph].count("Pad") == is_paddable
    assert sqnr_db(*(run_model(each, **pictures(0))[0] for each in (network(rest), ir.to_proto(model)))) > 100


SIZES = [{"x": {"min": [1, 16, 4, 4], "opt": [4, 16, 8, 8], "max": [8, 16, 32, 32]}}]


def noisy(kind="float"):
    """The sine keeps the noise of a large value, and little of its size."""
    dtype = {"float": np.float32, "float16": np.float16}[kind]
    weights = {"w0": normal(16, 16, 1, 1, seed=1), "wide": 2 * WEIGHTS["wide"]}
    body = "a = Conv(x, w0)  r = Relu(a)  b = Conv<pads=[1,1,1,1]>(r, wide)  y = Sin(b)"
    graph = f"g ({kind}[N,16,H,W] x) => ({kind}[N,16,H,W] y) {{ {body} }}"
    return parse_model(graph, **{name: each.astype(dtype) for name, each in weights.items()})


@pytest.fixture
def data(tmp_path):
    return write_shards(tmp_path / "calib", pictures)


def on_new_data(model, path):
    return sqnr_db(*(run_model(each, **pictures(77))[0] for each in (model, path)))


def test_a_noisy_model_gains_from_the_pad_and_its_engine_has_no_further_kernel(tmp_path, data, monkeypatch):
    spec = {"model": noisy(), "data": data, "targets": ["rtx3080"], "profiles": SIZES}
    padded, out = run_job(tmp_path, **spec)
    monkeypatch.setattr(Thresholds, "noisy_db", 0)
    plain, plain_out = run_job(tmp_path, **spec)

    graph, entry = Inspected(out / "model.int8-fp16.onnx"), read_ranges(out)["r"]
    assert (len(graph.of_type("Pad")), graph.of_type("Relu"), graph.of_type("Clip")) == (1, [], [])
    assert entry["smoothing"]["shift"] == 128 * entry["scale"]
    assert entry["scale"] == pytest.approx(read_ranges(plain_out)["r"]["scale"] / 2, rel=1e-3)
    assert not Inspected(plain_out / "model.int8-fp16.onnx").of_type("Pad")
    gained, without = (on_new_data(noisy(), each / "model.int8.onnx") for each in (out, plain_out))
    assert gained > without + 0.5
    assert padded.engines[0].details["kernels"]["total"] == plain.engines[0].details["kernels"]["total"]


@pytest.mark.parametrize(
    ("form", "spec"), [("tensorrt", {"runtime": "tensorrt"}), ("rtx-sm75", {"targets": ["t4"]})]
)
def test_no_pad_goes_to_a_builder_that_has_no_use_for_it(tmp_path, data, form, spec):
    _, out = run_job(tmp_path, model=noisy(), data=data, **spec)
    own = out / f"model.int8-fp16.{form}.onnx"
    assert [len(Inspected(each).of_type("Pad")) for each in (out / "model.int8-fp16.onnx", own)] == [1, 0]
    assert on_new_data(noisy(), own) > 20


def test_the_fp16_graph_to_beat_is_not_slowed_by_a_pad(tmp_path, data):
    _, out = run_job(tmp_path, model=noisy(), data=data)
    to_baseline(model := ir.load(out / "model.int8.onnx"), {})
    assert "Pad" not in [node.op_type for node in model.graph]
    assert run_model(ir.to_proto(model), **pictures(0))[0].shape == (16, 16, 8, 8)


def test_a_model_in_fp16_is_padded_in_fp16(tmp_path):
    data = write_shards(tmp_path / "calib", lambda seed: {"x": pictures(seed)["x"].astype(np.float16)})
    manifest, out = run_job(tmp_path, model=noisy(kind="float16"), data=data)
    assert len(Inspected(out / "model.int8-fp16.onnx").of_type("Pad")) == 1
    assert manifest.quality.sqnr_db > 20


def test_a_pooled_relu_is_shifted_for_all_its_readers_but_not_for_classic_tensorrt(tmp_path, data):
    pool = "p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(r)"
    model = network(f"{pool}  b = Conv(p, w1)  c = Conv(p, w2)  y = Concat<axis=2>(b, c)")
    _, out = run_job(tmp_path, model=model, data=data, runtime="tensorrt")
    standard, classic = out / "model.int8-fp16.onnx", out / "model.int8-fp16.tensorrt.onnx"
    assert [len(Inspected(each).of_type("Relu")) for each in (standard, classic)] == [0, 1]
    assert Inspected(standard).of_type("Clip") == []
    entry = read_ranges(out)["p"]
    assert entry["smoothing"]["shift"] == 128 * entry["scale"]
    assert on_new_data(model, standard) > on_new_data(model, classic) + 1 > 30
