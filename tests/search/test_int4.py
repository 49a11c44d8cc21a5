"""INT4 jobs, as far as their graphs."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from calibrant.errors import CalibrantError
from calibrant.spec import JobSpec
from calibrant.system.settings import Settings
from calibrant_workers.pipeline.check import check
from calibrant_workers.quantization.thresholds import Thresholds
from calibrant_workers.search import awq
from tests.support.decoders import decoder, tokens
from tests.support.devices import DEVICES
from tests.support.models import normal, parse_model, run_model, sqnr_db, write_model
from tests.support.pipeline import InProcessJob, calibrate
from tests.support.quantizing import Inspected, uneven, write_shards

GRAPH = "model.int4-fp16.onnx"


def job_for(tmp_path, model, least_db=5, **spec):
    data = write_shards(tmp_path / "calib", tokens)
    return InProcessJob(
        tmp_path, model=model, data=data, precision="int4", quality={"min_sqnr_db": least_db}, **spec
    )


def new_data_db(model, out):
    return sqnr_db(run_model(model, **tokens(99))[0], run_model(out / GRAPH, **tokens(99))[0])


def weight_types(path):
    graph = Inspected(path)
    products = [*graph.of_type("MatMul"), *graph.of_type("Gemm")]
    sources = {node.output[0].split("_")[0]: graph.producers.get(node.input[1]) for node in products}
    return {name: node and graph.constants[node.input[0]].dtype.name for name, node in sources.items()}


def test_matrices_are_in_blocks_with_fp16_scales_and_the_figure_holds_on_new_data(tmp_path):
    manifest, out = job_for(tmp_path, model := decoder()).finish()
    graph = Inspected(out / GRAPH)
    assert [file.path for file in manifest.files if file.path.endswith(".onnx")] == [GRAPH]
    assert not graph.of_type("QuantizeLinear")
    codes, scales = (
        graph.constants[name] for name in graph.producers[graph.nodes["down1_node"].input[1]].input
    )
    assert (codes.shape, codes.dtype, scales.shape, scales.dtype) == (
        (320, 192),
        ml_dtypes.int4,
        (5, 192),
        "f2",
    )
    assert (np.int8(codes).min(), np.int8(codes).max(), scales.min() > 0) == (-8, 7, True)
    assert weight_types(out / GRAPH)["logits"] == "int8"
    assert (manifest.quality.precision, manifest.quality.quantized_layers) == ("int4", 6)
    assert manifest.quality.sqnr_db == pytest.approx(new_data_db(model, out), abs=0.3)


@pytest.mark.parametrize("device", DEVICES)
def test_scales_clipping_and_gptq_each_gain(tmp_path, monkeypatch, device):
    monkeypatch.setenv("CALIBRANT_DEVICE", device)

    def db(**spec):
        return new_data_db(decoder(), job_for(tmp_path, decoder(), **spec).finish()[1])

    figures = [db()]
    for name in ("worth_folding_db", "worth_a_mul_db"):
        monkeypatch.setattr(Thresholds, name, 99)
    figures.append(db())
    monkeypatch.setattr(Thresholds, "block_clippings", (1,))
    figures += [db(), db(search={"max_candidates": 1})]
    assert (np.diff(figures) < [-0.1, -1, -5]).all(), figures


def test_the_graph_does_not_depend_on_how_many_layers_are_tuned_at_once(tmp_path, monkeypatch):
    together = job_for(tmp_path, decoder()).finish()[1]
    monkeypatch.setattr(awq, "_GROUP_BYTES", {"cpu": 0, "cuda": 0})
    assert (job_for(tmp_path, decoder()).finish()[1] / GRAPH).read_bytes() == (together / GRAPH).read_bytes()


def test_a_tied_matrix_is_stored_once(tmp_path):
    _, out = job_for(tmp_path, model := decoder(tied=True)).finish()
    assert [each.dtype for each in Inspected(out / GRAPH).constants.values() if 500 in each.shape] == ["f2"]
    assert new_data_db(model, out) > 25


def test_a_tied_matrix_that_shares_a_scaled_input_keeps_its_own_copy(tmp_path):
    graph = """g (int64[N,T] ids) => (float[N,T,500] logits, float[N,T,128] other) { e = Gather(table, ids)
        n = LayerNormalization(e, gain)  logits = MatMul(n, head)  other = MatMul(n, w) }"""
    table = normal(500, 128)
    model = parse_model(graph, table=table, head=table.T.copy(), gain=uneven(128, 0), w=normal(128, 128))
    _, out = job_for(tmp_path, model).finish()
    assert "gain_smoothed_fp16" in Inspected(out / GRAPH).constants
    assert new_data_db(model, out) > 50


def test_the_matrix_that_misses_the_gate_gets_int8_weights(tmp_path):
    """Its first rows are large and cancel each other, which leaves the others no levels."""
    graph = """g (float[N,128] x) => (float[N,128] y) { a = MatMul(x, w1)  b = MatMul(x, w2)
        c = MatMul(x, w3)  d = MatMul(x, w4)  y = Sum(a, b, c, d) }"""
    weights = {f"w{n}": normal(128, 128, seed=n) for n in range(1, 5)}
    weights["w2"] *= 2
    weights["w2"][::64], weights["w2"][1::64] = 40, -40
    x = normal(2048, 128)
    x[:, 1::64] = x[:, ::64]
    job = {"precision": "int4", "method": "auto", "quality": {"min_sqnr_db": 22}}
    manifest, out = calibrate(tmp_path, parse_model(graph, **weights), {"x": x}, **job)
    assert weight_types(out / GRAPH) == {"a": "int4", "b": "int8", "c": "int4", "d": "int4"}
    assert (manifest.quality.quantized_share, manifest.quality.passed) == (0.75, True)
    assert "layers_kept_float" in {each.code for each in manifest.warnings}


def test_keep_float_leaves_a_matrix_in_fp16(tmp_path):
    types = weight_types(job_for(tmp_path, decoder(), keep_float=["up0*"]).finish()[1] / GRAPH)
    assert (types["up0"], types["gate0"]) == (None, "int4")


@pytest.mark.parametrize("dtype", ["float", "float16"])
@pytest.mark.parametrize("method", ["auto", "max"])
def test_odd_sizes_layouts_and_shared_weights_keep_their_meaning(tmp_path, dtype, method):
    graph = f"""g ({dtype}[N,201] x) => ({dtype}[N,33] y) {{
        a = Gemm<transB=1, alpha=0.5>(x, wa, bias)  r = Relu(a)  b = MatMul(r, wb)
        c = MatMul(b, shared)  d = MatMul(c, shared)  t = Transpose(d)  e = Gemm<transA=1>(t, we)
        y = Gemm(e, wy, last) }}"""
    shapes = {"wa": (130, 201), "bias": (130,), "wb": (130, 96), "shared": (96, 96), "we": (96, 64)}
    shapes |= {"wy": (64, 33), "last": (33,)}
    kind = "f2" if dtype == "float16" else "f4"
    weights = {
        name: normal(*shape, seed=n, scale=0.1).astype(kind) for n, (name, shape) in enumerate(shapes.items())
    }
    weights["wa"][:7] = weights["wy"][:, 3] = 0
    model, x = parse_model(graph, **weights), normal(512, 201).astype(kind)
    _, out = calibrate(tmp_path, model, {"x": x}, precision="int4", method=method, quality={"min_sqnr_db": 5})
    assert weight_types(out / GRAPH) == dict.fromkeys("abcde", "int4") | {"y": "int8"}
    assert sum(each.dtype == ml_dtypes.int4 for each in Inspected(out / GRAPH).constants.values()) == 4
    assert sqnr_db(run_model(model, x=x)[0], run_model(out / GRAPH, x=x)[0]) > 13


def test_grid_sample_keeps_its_mode_in_the_later_opset(tmp_path):
    graph = """g (float[N,2,4,128] x, float[N,4,128,2] grid) => (float[N,2,4,128] y) {
        sampled = GridSample<mode="bilinear">(x, grid)  y = MatMul(sampled, w) }"""
    model, feeds = (
        parse_model(graph, w=normal(128, 128)),
        {"x": normal(8, 2, 4, 128), "grid": normal(8, 4, 128, 2)},
    )
    _, out = calibrate(tmp_path, model, feeds, precision="int4", quality={"min_sqnr_db": 5})
    assert onnx.load(out / GRAPH).opset_import[0].version == 21
    assert sqnr_db(run_model(model, **feeds)[0], run_model(out / GRAPH, **feeds)[0]) > 18


def test_a_model_with_no_matrix_for_it_is_told_why(tmp_path):
    with pytest.raises(CalibrantError, match="over 64 input channels") as raised:
        job_for(tmp_path, decoder(width=32, inner=64)).finish()
    assert raised.value.code == "nothing_to_quantize"


@pytest.mark.parametrize(("width", "layers", "code"), [(192, 6, None), (32, 0, "nothing_to_quantize")])
def test_check_goes_by_the_matrices_that_int4_takes(tmp_path, width, layers, code):
    model = write_model(decoder(width=width, inner=2 * width), tmp_path / "model.onnx")
    data = write_shards(tmp_path / "calib", tokens)
    spec = JobSpec(model=str(model), data=str(data), precision="int4")
    found = check(spec, Settings(allow_local_paths=True))
    assert (len(found.quantized), found.error and found.error.code) == (layers, code)
