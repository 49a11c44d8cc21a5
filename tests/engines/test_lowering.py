"""Graphs for TensorRT 8.6: valid at opset 17, with the same results."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from calibrant.errors import CalibrantError
from calibrant_workers.engines.lowering import lower
from calibrant_workers.graph.files import load_model
from calibrant_workers.graph.normalize import normalize
from calibrant_workers.quantization.fp16 import widen
from tests.support import families
from tests.support.lowering_cases import ASSERTED, RESPELT, X
from tests.support.messages import lacks
from tests.support.models import normal, parse_model, run_model, sqnr_db
from tests.support.pipeline import calibrate


def lowered(model):
    facts = lower(model)
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    assert [each.version for each in proto.opset_import] == [17]
    return proto, facts


@pytest.mark.parametrize("case", RESPELT)
def test_newer_spellings_keep_their_results(case):
    proto, facts = lowered(normalize(ir.from_proto(RESPELT[case])))
    assert sqnr_db(run_model(RESPELT[case], **X)[0], run_model(proto, **X)[0]) > 100
    assert not any([facts.has_fp16, facts.has_int8, *facts.stays_fp32.values()])
    assert not any(node.op_type == "Shape" and node.attribute for node in proto.graph.node)


@pytest.mark.parametrize("family", ["residual", "depthwise", "upsampling", "transformer", "affine"])
def test_a_quantized_graph_keeps_its_codes_and_has_no_fp16_left(tmp_path, family):
    model, data = getattr(families, family)()
    manifest, out = calibrate(tmp_path, model, data, method="auto", precision="int8")
    proto, facts = lowered(load_model(out / "model.int8-fp16.onnx"))
    expected = run_model(model, **data)[0]
    assert sqnr_db(expected, run_model(proto, **data)[0]) == pytest.approx(manifest.quality.sqnr_db, abs=0.3)
    assert (facts.has_fp16, facts.has_int8) == (True, True)
    assert "Cast" not in [node.op_type for node in proto.graph.node]
    constants = {each.name: each for each in proto.graph.initializer}
    assert onnx.TensorProto.FLOAT16 not in {each.data_type for each in constants.values()}
    assert not any(
        node.op_type == "DequantizeLinear" and node.input[0] in constants for node in proto.graph.node
    )


@pytest.mark.parametrize("joint", [False, True])
def test_beside_int8_attention_every_product_by_a_matrix_has_two_axes(tmp_path, joint):
    model, data = families.transformer(joint=joint)
    _, out = calibrate(tmp_path, model, data, precision="int8", keep_float=["o0_node"])
    graph = load_model(out / "model.int8-fp16.onnx")
    widen(unchanged := graph.clone())
    proto = onnx.shape_inference.infer_shapes(lowered(graph)[0])
    ranks = {each.name: len(each.type.tensor_type.shape.dim) for each in proto.graph.value_info}
    made_by = {node.output[0]: node.op_type for node in proto.graph.node}
    rows = [node.input[0] for node in proto.graph.node if node.op_type == "MatMul"]
    layers = 8 if joint else 12
    assert Counter(map(ranks.get, rows)) == {2: layers, 4: 4}
    assert Counter(made_by[each] for each in rows if ranks[each] == 2) == {
        "DequantizeLinear": layers - 1,
        "Reshape": 1,
    }
    for batch, length in ((3, 5), (1, 24)):
        feeds = {"x0": data["x0"][:batch, :length], "mask": data["mask"][:batch, ..., :length]}
        assert sqnr_db(run_model(ir.to_proto(unchanged), **feeds)[0], run_model(proto, **feeds)[0]) > 45


@pytest.mark.parametrize(("precision", "name"), [("fp16", "fp16"), ("int8", "int8-fp16")])
def test_a_block_of_the_newest_operators_keeps_its_results(tmp_path, precision, name):
    graph = """g (float[N,T,64] x, bool[N,1,T,T] mask) => (float[N,T,64] y) {
        n = RMSNormalization(x, gain)  q = MatMul(n, wq)  k = MatMul(n, wk)  v = MatMul(n, wv)
        a = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>(q, k, v, mask)
        o = MatMul(a, wo)  y = Swish(o) }"""
    widths = {"wq": 64, "wk": 32, "wv": 32, "wo": 64}
    weights = {name: normal(64, widths[name], seed=seed, scale=1 / 8) for seed, name in enumerate(widths)}
    model = parse_model(graph, 24, gain=np.ones(64, "f"), **weights)
    data = {"x": normal(16, 9, 64, seed=9), "mask": normal(16, 1, 9, 9) > -1}
    manifest, out = calibrate(tmp_path, model, data, precision=precision)
    proto, _ = lowered(load_model(out / f"model.{name}.onnx"))
    assert sqnr_db(run_model(model, **data)[0], run_model(proto, **data)[0]) > manifest.quality.sqnr_db - 1


def _before_each_q(proto):
    made_by = {node.output[0]: node.op_type for node in proto.graph.node}
    return [made_by.get(node.input[0]) for node in proto.graph.node if node.op_type == "QuantizeLinear"]


def test_a_factor_before_a_pair_gets_an_offset_and_convolutions_a_kernel_shape():
    model, x = ASSERTED["a factor for each channel before a pair"], normal(4, 32, 8, 8)
    proto, _ = lowered(normalize(ir.from_proto(model)))
    assert ("Mul" in _before_each_q(model), "Mul" in _before_each_q(proto)) == (True, False)
    assert sqnr_db(run_model(model, x=x)[0], run_model(proto, x=x)[0]) > 35
    attributes = [each for node in proto.graph.node if node.op_type == "Conv" for each in node.attribute]
    assert [list(each.ints) for each in attributes if each.name == "kernel_shape"] == [[1, 1]] * 2


@pytest.mark.parametrize(
    ("factor", "offset", "convolution", "left"),
    [
        (0.17, -0.3, "Conv(shifted, w, b)", []),
        (0.17, 3e-5, "Conv(shifted, w)", []),
        (0.17, -0.3, "Conv<pads=[1,1,1,1]>(shifted, w, b)", ["Mul", "Add"]),
        (0.17, -100, "Conv(shifted, w, b)", ["Mul", "Add"]),
        (1e-3, -0.3, "Conv(shifted, w, b)", ["Mul"]),
    ],
)
def test_scalars_before_a_convolution_go_into_it_where_that_is_harmless(factor, offset, convolution, left):
    graph = f"""g (float[N,4,5,5] x) => (float[N,6,H,W] y) {{
        r = Relu(x)  scaled = Mul(factor, r)  shifted = Add(scaled, offset)  y = {convolution} }}"""
    weights = {"w": normal(6, 4, 3, 3), "b": normal(6)}
    model = parse_model(graph, factor=np.float32([factor]), offset=np.float32(offset), **weights)
    x = normal(2, 4, 5, 5)
    expected, proto = run_model(model, x=x)[0], lowered(ir.from_proto(model))[0]
    assert [node.op_type for node in proto.graph.node] == ["Relu", *left, "Conv"]
    assert sqnr_db(expected, run_model(proto, x=x)[0]) > 100


def test_fp16_inputs_and_outputs_keep_their_type():
    model = parse_model(
        "g (float16[N,4] x) => (float16[N,4] y) { y = MatMul(x, w) }", w=np.float16(normal(4, 4))
    )
    proto, facts = lowered(normalize(ir.from_proto(model)))
    x = np.float16(normal(3, 4, seed=1))
    np.testing.assert_array_equal(run_model(proto, x=x)[0], run_model(model, x=x)[0], strict=True)
    assert (facts.has_fp16, any(facts.stays_fp32.values())) == (True, False)


def test_a_weight_that_two_layers_share_gets_a_pair_for_each():
    graph = """g (float[N,4] x) => (float[N,4] y) {
        w = DequantizeLinear(codes, scale)  h = MatMul(x, w)  y = MatMul(h, w) }"""
    model = parse_model(graph, 19, codes=np.int8(normal(4, 4) * 50), scale=np.float32([1, 2, 3, 4]) / 100)
    proto, _ = lowered(ir.from_proto(model))
    assert [node.op_type for node in proto.graph.node].count("QuantizeLinear") == 2
    x = normal(3, 4)
    np.testing.assert_allclose(run_model(proto, x=x)[0], run_model(model, x=x)[0], rtol=1e-5)


@pytest.mark.parametrize(
    ("node", "facts"),
    [
        ('y = Resize<antialias=1, mode="linear">(x, "", half)', ["Resize", "antialias"]),
        ("y = AveragePool<kernel_shape=[2,2], dilations=[2,1]>(x)", ["AveragePool", "dilations"]),
        ('y = ScatterND<reduction="add">(x, at, x)', ["ScatterND", "reduction"]),
        ("y = DeformConv(x, x, x)", ["DeformConv", "newer"]),
    ],
)
def test_what_the_parser_would_silently_misread_is_refused_by_node(node, facts):
    constants = {"half": np.float32([1, 1, 0.5, 0.5]), "at": np.int64([[0]])}
    model = parse_model(f"g (float[1,2,8,8] x) => (float[A,B,C,D] y) {{ {node} }}", 19, **constants)
    with pytest.raises(CalibrantError) as raised:
        lower(ir.from_proto(model))
    assert (raised.value.code, lacks(raised.value.message, '"y_node"', "8.6", *facts)) == ("build_failed", [])


@pytest.mark.parametrize(
    "masking",
    [
        "off = Sub(one, kept)  mask = Mul(off, huge)  masked = Add(scores, mask)",
        "keep = Cast<to=9>(kept)  masked = Where(keep, scores, huge)",
        "keep = Cast<to=9>(kept)  masked = Where(keep, scores, endless)",
        """keep = Cast<to=9>(kept)  size = Shape(kept)  all = ConstantOfShape<value=float[1] {-1e9}>(size)
           masked = Where(keep, scores, all)""",
    ],
    ids=["added", "chosen", "infinite", "filled"],
)
def test_a_mask_beside_int8_fits_fp16_and_still_masks(tmp_path, masking):
    graph = f"""g (float[N,32] x, float[N,32] kept) => (float[N,32] y) {{
        scores = MatMul(x, w)  {masking}  y = Softmax(masked) }}"""
    numbers = {"one": 1, "huge": np.finfo("f").min, "endless": -np.inf}
    constants = {name: np.float32(each) for name, each in numbers.items() if name in masking}
    data = {"x": normal(16, 32), "kept": np.float32(normal(16, 32, seed=2) > 0)}
    model = parse_model(graph, w=normal(32, 32, seed=1, scale=0.2), **constants)
    _, out = calibrate(tmp_path, model, data)
    proto, _ = lowered(load_model(out / "model.int8-fp16.onnx"))
    fillings = [each.t for node in proto.graph.node for each in node.attribute if each.HasField("t")]
    least = min(onnx.numpy_helper.to_array(each).min() for each in (*proto.graph.initializer, *fillings))
    (y,) = run_model(proto, **data)
    assert (least, y[data["kept"] == 0].max()) == (-1e4, 0)
