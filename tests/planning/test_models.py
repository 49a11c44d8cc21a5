"""Models as people have them, each through a whole job."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper

from calibrant.errors import CalibrantError
from calibrant_workers.graph import files
from calibrant_workers.graph.rewrites import opset
from calibrant_workers.graph.rtx import start_rtx
from tests.support.graphs import interface, op_types
from tests.support.models import conv_model, normal, parse_model, run_model, sqnr_db
from tests.support.pipeline import calibrate, read_ranges, refusal, run_job, write_shards

X = normal(8, 16, 8, 8)
W = normal(16, 16, 3, 3, seed=1, scale=0.1)
BUILD = {"targets": ["rtx3080"]}


def assert_close(folder, model, **feeds):
    for name in ("model.int8.onnx", "model.int8-fp16.onnx"):
        for expected, actual in zip(
            run_model(model, **feeds), run_model(folder / name, **feeds), strict=True
        ):
            assert sqnr_db(expected, actual) > 28


def test_names_with_colons_and_spaces_round_trip(tmp_path):
    names = {"x": "input:0", "c1": "onnx::Conv_1", "r1": "a b", "y": "out/é:0"}
    model = conv_model()
    for node in model.graph.node:
        node.input[:], node.output[:] = (
            [names.get(n, n) for n in side] for side in (node.input, node.output)
        )
    model.graph.input[0].name, model.graph.output[0].name = names["x"], names["y"]
    manifest, folder = calibrate(tmp_path, model, {"input:0": X}, exports=["trt-cache"], **BUILD)
    again, second = run_job(tmp_path, model=model, calib=folder / "calibration.cache")

    assert set(read_ranges(folder)) == set(names.values())
    assert again.provenance["calibration_cache"]["matched"] == 4
    assert read_ranges(second)["a b"]["amax"] == pytest.approx(read_ranges(folder)["a b"]["amax"])
    assert manifest.state == again.state == "succeeded"


def test_external_weights_stay_external_in_a_model_too_large_for_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SINGLE_FILE_BYTES", 1000)
    path = tmp_path / "net.onnx"
    onnx.save(conv_model(opset=11), path, save_as_external_data=True, all_tensors_to_one_file=False)
    manifest, folder = calibrate(tmp_path, path, {"x": X}, **BUILD)
    later, _ = run_job(tmp_path, model=f"job://{manifest.job}", targets=["t4"])

    assert manifest.state == later.state == "succeeded"
    assert {"model.int8.onnx.data", "model.int8-fp16.onnx.data"} <= {file.path for file in manifest.files}
    assert len(manifest.provenance["model"]["external_data"]) == 2
    assert_close(folder, conv_model(), x=X)


def test_a_missing_side_file_is_named_and_may_be_given_elsewhere(tmp_path):
    path = tmp_path / "net.onnx"
    onnx.save(conv_model(), path, save_as_external_data=True, location="w.bin")
    moved = (tmp_path / "w.bin").rename(tmp_path / "elsewhere")
    error = refusal(tmp_path, model=path, precision="fp32")
    assert (error.code, '"w.bin"' in error.message) == ("missing_weights", True)
    assert (
        run_job(tmp_path, model=path, precision="fp32", model_files={"w.bin": moved})[0].state == "succeeded"
    )


@pytest.mark.parametrize("version", [11, 17])
def test_branches_keep_the_outer_tensors_and_weights_that_they_capture(tmp_path, version):
    model = parse_model(
        """g (float[N,16,8,8] x, bool flag) => (float[N,16,8,8] y) {
            c = Conv<pads=[1,1,1,1]>(x, w)
            r = Relu(c)
            y = If(flag) <
                then_branch = yes () => (float[N,16,8,8] a) { [inner] a = Conv<pads=[1,1,1,1]>(r, w) },
                else_branch = no () => (float[N,16,8,8] b) { t = Transpose<perm=[1,0,2,3]>(v)
                    [other] b = Conv<pads=[1,1,1,1]>(c, t) }
            >
        }""",
        version,
        w=W,
        v=W * 2,
    )
    manifest, folder = calibrate(tmp_path, model, {"x": X, "flag": True}, {"x": X, "flag": False}, **BUILD)

    assert (manifest.state, manifest.quality.quantized_layers) == ("succeeded", 3)
    for flag in (True, False):
        assert_close(folder, model, x=X, flag=np.array(flag))


def test_a_weight_that_holds_nan_is_named(tmp_path):
    manifest, _ = calibrate(tmp_path, conv_model(w2=np.where(np.abs(W) > 0.3, np.nan, W)), {"x": X})
    (warning,) = (warning for warning in manifest.warnings if warning.code == "nan_weights")
    assert '"y_node"' in warning.message


def test_a_batch_size_written_into_the_graph_is_named_and_can_be_given(tmp_path):
    graph = "g (float[N,16,8,8] x) => (float[N,576] y) { c = Conv(x, w) y = Reshape(c, shape) }"
    model = parse_model(graph, w=W, shape=[1, 576])
    with pytest.raises(CalibrantError, match=r'"y_node".*Reshape.*batch_size') as raised:
        calibrate(tmp_path, model, {"x": X})

    assert raised.value.code == "data_mismatch"
    assert "onnxruntime" not in raised.value.message
    assert calibrate(tmp_path, model, {"x": X}, batch_size=1)[0].state == "succeeded"


def test_a_loop_survives(tmp_path):
    model = parse_model(
        """g (float[N,16] x) => (float[N,16] y) {
            h = MatMul(x, w)
            y = Loop(n, "", h) <body = step (int64 i, bool go, float[N,16] s) => (bool on, float[N,16] t) {
                on = Identity(go) m = MatMul(s, w) t = Add(m, h) }>
        }""",
        w=normal(16, 16, scale=0.1),
        n=np.int64(3),
    )
    manifest, folder = calibrate(tmp_path, model, {"x": normal(8, 16)}, **BUILD)
    assert manifest.state == "succeeded"
    assert_close(folder, model, x=normal(8, 16))


@pytest.mark.parametrize("version", [9, 11])
def test_an_old_model_that_lists_its_weights_as_inputs_is_converted_and_compared(tmp_path, version):
    model = conv_model(opset=version)
    model.ir_version = 3
    model.graph.input.extend(
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in model.graph.initializer
    )
    manifest, folder = calibrate(tmp_path, model, {"x": X}, **BUILD)
    result = onnx.load(folder / "model.int8.onnx")

    onnx.checker.check_model(result, full_check=True)
    assert list(interface(result)) == ["x", "y"]
    assert (manifest.state, manifest.quality.quantized_layers) == ("succeeded", 2)
    assert manifest.provenance["conversion"] == {"sqnr_db": 200, "on": "data"}


def test_a_conversion_that_changes_results_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(opset, "restore_opset_10_resize", lambda model: None)
    model = parse_model(
        'g (float[N,2,4,4] x) => (float[N,2,2,2] y) { y = Resize<mode="nearest">(x, s) }',
        10,
        s=np.float32([1, 1, 0.6, 0.6]),
    )
    error = refusal(tmp_path, model=model, precision="fp32")
    assert (error.code, '"y"' in error.message) == ("opset_conversion", True)


LAYERS = {
    "1-D": ([16, 9], "y = Conv(x, w)", (16, 16, 3)),
    "3-D": ([16, 3, 3, 3], "y = Conv(x, w)", (16, 16, 2, 2, 2)),
    "grouped": ([32, 4, 4], "y = Conv<group=2>(x, w)", (32, 16, 3, 3)),
    "transposed": ([16, 4, 4], "y = ConvTranspose<strides=[2,2]>(x, w)", (16, 32, 2, 2)),
    "Gemm": ([32], "y = Gemm<transB=1, alpha=0.5, beta=2.0>(x, w, b)", (16, 32)),
    "Gemm, transposed input": ([32], "t = Transpose(x) y = Gemm<transA=1>(t, w)", (32, 16)),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_each_kind_of_layer_with_its_weight_in_a_constant_node(tmp_path, kind):
    sample, body, shape = LAYERS[kind]
    axes = ",".join(map(str, sample))
    model = parse_model(
        f"g (float[N,{axes}] x) => (float[N{',?' * len(sample)}] y) {{ {body} }}", b=normal(16)
    )
    weight = onnx.numpy_helper.from_array(normal(*shape, seed=1))
    model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=weight))
    manifest, folder = calibrate(tmp_path, model, {"x": normal(8, *sample)}, **BUILD)

    assert (manifest.state, manifest.quality.quantized_layers) == ("succeeded", 1)
    assert_close(folder, model, x=normal(8, *sample))


def test_a_half_precision_model_with_a_scalar_a_shape_input_and_two_outputs(tmp_path):
    model = parse_model(
        """g (float16[N,16,8,8] x, float16 gain, int64[2] shape) => (float16[N,16,6,6] y, float16[?,?] z) {
            m = Mul(x, gain) y = Conv(m, w) z = Reshape(y, shape)
        }""",
        w=np.float16(W),
    )
    shards = [{"x": X[:count], "gain": 0.5, "shape": [count, 576]} for count in (2, 8)]
    manifest, _ = calibrate(tmp_path, model, *shards, **BUILD)

    assert (manifest.state, list(manifest.quality.outputs)) == ("succeeded", ["y", "z"])
    assert manifest.engines[0].details["profiles"][0]["shape"] == {
        "min": [2, 576],
        "opt": [8, 576],
        "max": [8, 576],
    }


@pytest.mark.parametrize(
    "selection",
    [
        "g = Greater(c, big) n = NonZero(g) i = Transpose(n) e = GatherND(c, i) z = Relu(e)",
        """b = Reshape(c, boxes) m = ReduceMax<axes=[2]>(b) s = Transpose<perm=[0,2,1]>(m)
        n = NonMaxSuppression(b, s, most, half, big) f = Cast<to=1>(n) e = Reshape(f, flat) z = Relu(e)""",
    ],
    ids=["NonZero", "NMS"],
)
def test_selecting_nothing_adds_nothing(tmp_path, selection):
    model = parse_model(
        f"g (float[N,16,8,8] x) => (float[N,16,6,6] y, float[K] z) {{"
        f"c = Conv(x, w) y = Relu(c) {selection} }}",
        w=W,
        big=np.float32(1000),
        half=np.float32(0.5),
        **{"boxes": [0, -1, 4], "most": [5], "flat": [-1]},
    )
    manifest, folder = calibrate(tmp_path, model, {"x": X}, observe="all")
    empty = read_ranges(folder)["e"]
    assert (manifest.state, empty["count"], empty["amax"]) == ("succeeded", 0, None)


def qdq_model(zero=0):
    return parse_model(
        """g (float[N,16,8,8] x) => (float[N,16,6,6] y) {
            q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
            w = DequantizeLinear<axis=0>(wq, ws) b = DequantizeLinear(bq, s) y = Conv(d, w, b)
        }""",
        13,
        s=np.float32(0.03),
        z=np.int8(zero),
        wq=np.int8(W * 200),
        ws=np.full(16, 0.005, np.float32),
        bq=np.arange(16, dtype=np.int32),
    )


@pytest.mark.parametrize("with_data", [False, True])
def test_a_model_with_its_own_qdq_is_built_as_it_is(tmp_path, with_data):
    data = write_shards(tmp_path / "calib", {"x": X}) if with_data else None
    manifest, folder = run_job(tmp_path, model=qdq_model(), data=data, **BUILD)

    assert (manifest.state, manifest.quality.measured) == ("succeeded", with_data)
    assert ("compared_with_itself" in [warning.code for warning in manifest.warnings]) == with_data
    assert op_types(onnx.load(folder / "model.int8.onnx")).count("QuantizeLinear") == 1
    np.testing.assert_array_equal(run_model(folder / "model.int8.onnx", x=X), run_model(qdq_model(), x=X))


def test_quantization_that_tensorrt_cannot_use_is_refused_by_node(tmp_path):
    integer = parse_model(
        """g (float[N,16,8,8] x) => (float[N,16,6,6] y) {
            q = QuantizeLinear(x, s, z) c = QLinearConv(q, s, z, w, s, z, s, z) y = DequantizeLinear(c, s, z)
        }""",
        s=np.float32(0.1),
        z=np.int8(0),
        w=np.int8(W * 200),
    )
    operator, shifted = refusal(tmp_path, model=integer), refusal(tmp_path, model=qdq_model(zero=3))
    assert operator.code == shifted.code == "unsupported_model"
    assert all(fact in operator.message for fact in ('"c_node"', "QLinearConv"))
    assert all(fact in shifted.message for fact in ('"q_node"', "QuantizeLinear", "zero point"))


def test_an_operator_that_tensorrt_lacks_fails_only_a_job_with_targets(tmp_path):
    model = parse_model("g (float[N,4,4] x) => (float[N] y) { y = Det(x) }")
    assert 'node "y_node" (Det)' in refusal(tmp_path, model=model, precision="fp32", **BUILD).message
    manifest, _ = run_job(tmp_path, model=model, precision="fp32")
    assert (manifest.state, [w.code for w in manifest.warnings][:1]) == ("succeeded", ["unsupported_model"])


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = RoiAlign(x, boxes, zero)", "use `runtime: tensorrt`"),
        ("y = MaxPool<kernel_shape=[2,2], dilations=[2,1]>(x)", "dilations = "),
        ('y = Resize<mode="linear", antialias=1>(x, "", half)', "antialias = 1"),
        ('y = ScatterElements<reduction="add">(x, places, x)', "reduction = add"),
        ("p, i = MaxPool<kernel_shape=[2,2]>(x) y = Cast<to=1>(i)", "one output"),
    ],
)
def test_what_tensorrt_rtx_cannot_read_is_foretold(tmp_path, body, reason):
    model = parse_model(
        f"g (float[1,1,4,4] x) => (float[?,?,?,?] y) {{ {body} }}",
        19,
        boxes=np.float32([[0, 0, 2, 2]]),
        zero=[0],
        half=np.float32([1, 1, 0.5, 0.5]),
        places=np.zeros((1, 1, 4, 4), np.int64),
    )
    error = refusal(tmp_path, model=model, precision="fp32", runtime="tensorrt-rtx", **BUILD)
    assert (error.code, reason in error.message) == ("unsupported_model", True)
    with start_rtx(tmp_path) as rtx:
        assert rtx.refusal(ir.from_proto(model), []).node in error.message


def test_a_matrix_product_of_integers_is_refused_by_node(tmp_path):
    graph = "g (int8[N,4] x) => (int8[N,4] y) { i = Cast<to=6>(x) p = MatMul(i, w) y = Cast<to=3>(p) }"
    model = parse_model(graph, w=np.eye(4, dtype=np.int32))
    assert '"p_node" (MatMul)' in refusal(tmp_path, model=model, precision="fp32", **BUILD).message


def test_a_float_input_that_decides_a_shape_is_refused_by_node(tmp_path):
    model = parse_model('g (float[1,1,4,4] x, float[4] s) => (float[?,?,?,?] y) { y = Resize(x, "", s) }')
    error = refusal(tmp_path, model=model, precision="fp32", **BUILD)
    assert error.code == "unsupported_model"
    assert all(fact in error.message for fact in ('"y_node"', "Resize", 'float input "s"'))


def test_a_layer_after_one_of_onnx_runtimes_own_operators_is_observed(tmp_path):
    graph = "g (float[N,16] x) => (float[N,16] y) { e = com.microsoft.Gelu(x) y = MatMul(e, w) }"
    model = parse_model(graph, w=normal(16, 16))
    model.opset_import.add(domain="com.microsoft", version=1)
    assert read_ranges(calibrate(tmp_path, model, {"x": normal(8, 16)}, observe="all")[1])["e"]["quantized"]


def test_a_plugins_node_passes_through_conversion_but_takes_no_data(tmp_path):
    model = parse_model("g (float[N,4] x) => (float[N,4] y) { r = Relu(x) y = EfficientNMS_TRT(r) }", 17)
    _, folder = run_job(tmp_path, model=model, precision="fp32")
    assert op_types(onnx.load(folder / "model.fp32.onnx")) == ["Relu", "EfficientNMS_TRT"]
    data = write_shards(tmp_path / "calib", {"x": normal(2, 4)})
    assert (
        'node "y_node" (EfficientNMS_TRT)'
        in refusal(tmp_path, model=model, precision="fp32", data=data).message
    )


@pytest.mark.parametrize(
    ("body", "facts"),
    [
        ("y = Add(x, i)", ["y_node", "float", "int64"]),
        ("y = Conv(x)", ["y_node", "Conv", "2 inputs"]),
        ("y = MatMul(x, w)", ["y_node"]),
        ("k = Constant<size=1>() y = Add(x, k)", ["k_node"]),
    ],
)
def test_a_broken_model_gets_one_line(tmp_path, body, facts):
    model = parse_model(f"g (float[N,4] x) => (float[N,4] y) {{ {body} }}", i=[1], w=normal(5, 4))
    error = refusal(tmp_path, model=model, precision="fp32")
    assert error.code == "invalid_model"
    assert all(fact in error.message for fact in facts)
    assert not any(noise in error.message for noise in ("\n", ".cc", "ONNXRuntimeError"))
