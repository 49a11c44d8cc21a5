"""FP16 is rounded in every figure, and what it would harm stays FP32."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from calibrant.system.settings import Settings
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.evaluation.probing import Probe
from calibrant_workers.evaluation.simulation import open_model, simulated
from calibrant_workers.graph.rewrites.shapes import infer_shapes
from tests.support.devices import DEVICES
from tests.support.models import normal, parse_model, run_model, sqnr_db
from tests.support.pipeline import calibrate, run_job
from tests.support.quantizing import Inspected
from tests.support.scoring import run_in_numpy

DENSE = {name: normal(32, 32, seed=seed, scale=32**-0.5) for seed, name in enumerate(["w1", "w2"])}
BUILT = {"int8": "model.int8-fp16.onnx", "fp16": "model.fp16.onnx"}
T4 = {"targets": ["t4"], "runtime": "tensorrt-rtx"}


@pytest.mark.parametrize("device", DEVICES)
def test_the_simulation_rounds_each_fp16_value_even_inside_control_flow(tmp_path, device):
    model = parse_model(
        """g (float[N] x, float16[N] given, bool flag) => (float[N] y, float16[N] z) {
            h = Cast<to=10>(x)  up = Add(h, large)  down = Sub(up, large)  y = Cast<to=1>(down)
            z = If(flag) <
                then_branch = a () => (float16[N] t) { inner = Add(given, large)  t = Sub(inner, large) },
                else_branch = b () => (float16[N] e) { e = Identity(given) }>
        }""",
        19,
        large=np.float16(1024),
    )
    loaded, x = ir.from_proto(model), np.linspace(0, 8, 100, dtype=np.float32)
    infer_shapes(loaded)
    settings = Settings(device=device)
    session = open_model(simulated(loaded, settings), settings, tmp_path)
    y, z = session.run(None, {"x": x, "given": np.float16(x), "flag": np.array(True)})
    np.testing.assert_array_equal(y, np.rint(np.float16(x)))
    np.testing.assert_array_equal(z, np.rint(np.float16(x)), strict=True)


def test_a_long_product_has_the_noise_of_its_running_sum(tmp_path):
    w, x = np.float16(normal(4096, 32, seed=1, scale=1 / 64)), np.float16(normal(64, 4096))
    model = parse_model("g (float[N,4096] x) => (float[N,32] y) { y = MatMul(x, w) }", w=np.float32(w))
    manifest, _ = calibrate(tmp_path, model, {"x": np.float32(x)}, precision="fp16")
    exact, running = np.float64(x) @ np.float64(w), np.float16(0)
    for start in range(0, 4096, 16):
        running = np.float16(running + np.float32(x[:, start : start + 16]) @ w[start : start + 16])
    assert sqnr_db(exact, np.float16(exact)) > sqnr_db(exact, running) + 20
    assert manifest.quality.sqnr_db == pytest.approx(sqnr_db(exact, running), abs=3.5)


def standardising(first="c = Sub(x, mean)"):
    graph = f"""g (float[N,32] x) => (float[N,32] y) {{
        {first}  a = MatMul(c, w1)  r = Relu(a)  y = MatMul(r, w2) }}"""
    return parse_model(graph, mean=np.full(32, 5000, "f"), **DENSE)


@pytest.mark.parametrize("first", ["c = Sub(x, mean)", "n = Neg(x)  m = Abs(n)  c = Sub(m, mean)"])
@pytest.mark.parametrize(
    ("precision", "method", "least"), [("int8", "auto", 30), ("int8", "max", 30), ("fp16", "max", 55)]
)
def test_a_large_offset_is_taken_away_in_fp32(tmp_path, first, precision, method, least):
    model, x = standardising(first), 5000 + normal(32, 32)
    manifest, out = calibrate(tmp_path, model, {"x": x}, precision=precision, method=method)
    really = sqnr_db(run_model(model, x=x)[0], run_in_numpy(out / BUILT[precision], x=x)[0])
    assert really > least
    assert manifest.quality.sqnr_db == pytest.approx(really, abs=1)
    types = Inspected(out / BUILT[precision]).types
    assert (types["c"], types["r"]) == (np.float32, np.float16)


def test_the_figure_is_the_rounded_graphs_where_the_model_chose_fp16_itself(tmp_path):
    graph = """g (float[N,32] x) => (float[N,32] y) {
        h = Cast<to=10>(x)  up = Add(h, mean)  c = Sub(up, mean)  a = MatMul(c, w)  y = Cast<to=1>(a) }"""
    model, x = parse_model(graph, mean=np.float16(1000), w=np.float16(DENSE["w1"])), normal(32, 32)
    manifest, out = calibrate(tmp_path, model, {"x": x}, precision="fp16", quality={"min_sqnr_db": 10})
    really = sqnr_db(run_model(model, x=x)[0], run_in_numpy(out / BUILT["fp16"], x=x)[0])
    assert manifest.quality.sqnr_db == pytest.approx(really, abs=1)


def test_a_product_stays_fp32_only_where_fp16_ruins_it(tmp_path):
    graph = "g (float[N,32] x) => (float[N,32] y) { a = MatMul(x, w1)  y = MatMul(a, w2) }"
    model = parse_model(graph, w1=DENSE["w1"] - DENSE["w1"].mean(0), w2=DENSE["w2"])
    for offset, products in ((30, []), (5000, ["a_node"])):
        manifest, _ = calibrate(tmp_path, model, {"x": offset + normal(32, 32)}, precision="fp16")
        assert manifest.provenance["fp32_products"] == {"fp16": products}
        assert manifest.quality.sqnr_db > 40


@pytest.mark.parametrize(("reader", "kind"), [("MatMul(s, w1)", np.float16), ("Log(s)", np.float32)])
def test_a_tiny_offset_stays_fp32_only_where_it_may_be_an_epsilon(tmp_path, reader, kind):
    graph = f"g (float[N,32] x) => (float[N,K] y) {{ r = Relu(x)  s = Add(r, tiny)  y = {reader} }}"
    model = parse_model(graph, tiny=np.float32(3e-5), w1=DENSE["w1"])
    _, out = run_job(tmp_path, model=model, precision="fp16")
    assert Inspected(out / BUILT["fp16"]).types["s"] == kind


@pytest.mark.parametrize(("least", "is_widened"), [(20, False), (42, True)])
def test_noise_from_all_over_the_graph_stays_in_fp16_unless_the_gate_is_near(tmp_path, least, is_widened):
    steps = (f"m{n} = Mul(v{n}, k)  up{n} = Add(m{n}, a)  v{n + 1} = Sub(up{n}, a)" for n in range(32))
    graph = f"g (float[N,32] v0) => (float[N,32] y) {{ {' '.join(steps)}  y = MatMul(v32, w1) }}"
    model = parse_model(graph, k=np.float32(1 + 2**-5), a=np.float32(12), w1=DENSE["w1"])
    spec = {"precision": "fp16", "quality": {"min_sqnr_db": least}}
    manifest, out = calibrate(tmp_path, model, {"v0": normal(32, 32)}, **spec)
    types = Inspected(out / BUILT["fp16"]).types
    assert any(types[f"up{n}"] == np.float32 for n in range(32)) == is_widened
    assert (manifest.quality.sqnr_db > 45) == is_widened


@pytest.mark.parametrize(("spec", "samples"), [({}, 16), ({"targets": ["rtx3080"]}, 128)])
def test_the_reserve_is_measured_on_all_samples_if_an_engine_may_come_of_it(tmp_path, spec, samples):
    model = parse_model("g (float[N,32] x) => (float[N,32] y) { y = MatMul(x, w1) }", w1=DENSE["w1"])
    manifest, _ = calibrate(tmp_path, model, *({"x": normal(16, 32, seed=n)} for n in range(8)), **spec)
    assert manifest.quality_by_precision["fp16"].samples == samples


ANGLES = {
    "MatMul": "p = Unsqueeze(f, last)  angle = MatMul(p, row)",
    "Einsum": 'angle = Einsum<equation="n,k->nk">(f, frequencies)',
    "Einsum with dots": 'angle = Einsum<equation="...n,k->...nk">(f, frequencies)',
    "Gemm": "p = Unsqueeze(f, last)  angle = Gemm<transB=1>(p, column, frequencies)",
    "Mul": "p = Unsqueeze(f, last)  angle = Mul(p, frequencies)",
}


@pytest.mark.parametrize("product", ANGLES)
@pytest.mark.parametrize("precision", BUILT)
def test_angles_stay_fp32_for_positions_that_the_data_never_reached(tmp_path, product, precision):
    graph = f"""g (float[N,32] x, int64[N] position) => (float[N,32] y) {{
        f = Cast<to=1>(position)  {ANGLES[product]}  turn = Cos(angle)
        q = MatMul(x, w1)  turned = Mul(q, turn)  y = MatMul(turned, w2) }}"""
    frequencies = np.float32(1e4 ** -np.linspace(0, 1, 32))
    model = parse_model(
        graph,
        last=np.int64([1]),
        row=frequencies[None],
        column=frequencies[:, None],
        frequencies=frequencies,
        **DENSE,
    )
    early = {"x": normal(32, 32), "position": np.arange(32) % 4}
    manifest, out = calibrate(tmp_path, model, early, precision=precision, **T4)
    late = early | {"position": np.arange(32) * 1001}
    assert sqnr_db(run_model(model, **late)[0], run_in_numpy(out / BUILT[precision], **late)[0]) > 30
    assert manifest.state == "succeeded"


def test_sampling_coordinates_stay_fp32_without_any_data(tmp_path):
    graph = """g (float[1,2,2,4000] x) => (float[1,2,2,4000] y) {
        flow = Conv(x, w)  t = Transpose<perm=[0,2,3,1]>(flow)  d = Div(t, half)  g = Add(d, grid)
        y = GridSample<align_corners=1>(x, g) }"""
    grid = np.float32(np.stack(np.meshgrid(np.linspace(-1, 1, 4000), [-1, 1]), -1)[None])
    model = parse_model(graph, w=normal(2, 2, 1, 1, scale=0.1), half=np.float32(2000), grid=grid)
    types = Inspected(run_job(tmp_path, model=model, precision="fp16")[1] / BUILT["fp16"]).types
    assert (types["flow"], types["d"], types["g"]) == (np.float16, np.float32, np.float32)


@pytest.mark.parametrize("after", ["y = Identity(joined)", "y = Transpose(joined)"])
def test_indices_beside_scores_stay_exact(tmp_path, after):
    graph = f"""g (float[N,32] x) => (float[A,B] y) {{
        l = MatMul(x, w)  score, index = TopK(l, one)  f = Cast<to=1>(index)
        joined = Concat<axis=1>(score, f)  {after} }}"""
    w = normal(32, 6000)
    model, x = parse_model(graph, w=w / np.linalg.norm(w, axis=0), one=np.int64([1])), w.T[5001::64].copy()
    _, out = run_job(tmp_path, model=model, precision="fp16", profiles=[{"x": "16x32"}])
    y = run_in_numpy(out / BUILT["fp16"], x=x)[0]
    assert (y[1] if "Transpose" in after else y[:, 1]).tolist() == list(range(5001, 6000, 64))
    assert onnx.load(out / BUILT["fp16"]).graph.initializer[-1].data_type == onnx.TensorProto.FLOAT16


def test_ids_from_a_float_table_stay_exact(tmp_path):
    graph = (
        "g (float[N,32] x) => (float[N,1] y) { l = MatMul(x, w)  i = ArgMax<axis=1>(l)  y = Gather(ids, i) }"
    )
    ids, x = np.arange(5001, 5033, dtype="f"), np.eye(32, dtype="f")
    _, out = run_job(tmp_path, model=parse_model(graph, w=x, ids=ids), precision="fp16")
    assert run_in_numpy(out / BUILT["fp16"], x=x)[0].ravel().tolist() == ids.tolist()


@pytest.mark.parametrize("device", DEVICES)
def test_a_models_own_fp16_qdq_rounds_to_nearest_in_every_onnx_runtime(tmp_path, device):
    """ONNX Runtime 1.22 to 1.27 truncates on the CPU, where a GPU worker too runs an engine's reference."""
    graph = """g (float[N,32] x) => (float[N,32] y) { h = Cast<to=10>(x)  q = QuantizeLinear(h, one, zero)
        d = DequantizeLinear(q, one, zero)  y = Cast<to=1>(d) }"""
    model, x = (
        ir.from_proto(
            onnx.shape_inference.infer_shapes(parse_model(graph, 19, one=np.float16(1), zero=np.int8(0)))
        ),
        np.full((2, 32), 2.75, "f"),
    )
    for where in {"cpu", device}:
        probe = Probe(model, Settings(device=where), tmp_path)
        assert next(probe.run([ReferenceBatch({"x": x}, 2)])).outputs["y"].min() == 3
