"""A broken model is refused. A bug in reading or rewriting a sound one is not blamed on it."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

from calibrant_workers.graph.runtime import RuntimeRefusalError
from tests.support.messages import lacks
from tests.support.models import conv_model, normal, parse_model
from tests.support.pipeline import calibrate, refusal, run_job


def failing(kind):
    def fail(*arguments, **options):
        raise kind("a bug")

    return fail


def small_model(body, opset=17, **weights):
    return parse_model(f"g (float[N,4] x) => (float[N,4] y) {{ {body} }}", opset, **weights)


@pytest.mark.parametrize("kind", [ValueError, TypeError, KeyError, RuntimeError])
@pytest.mark.parametrize(
    "function",
    [
        "calibrant.sources.wire.read_field",
        "calibrant_workers.graph.files.tensor_in_file",
        "calibrant_workers.graph.normalize.fold_batch_norm",
        "calibrant_workers.graph.rewrites.opset._restore_names",
        "calibrant_workers.planning.survey_job.made_up_feeds",
    ],
)
def test_a_bug_is_not_blamed_on_the_model(tmp_path, monkeypatch, function, kind):
    monkeypatch.setattr(function, failing(kind))
    with pytest.raises(kind, match="a bug"):
        run_job(tmp_path, model=conv_model(opset=11), precision="fp32")


def test_a_bug_in_lowering_an_opset_is_not_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr("calibrant_workers.graph.rewrites.opset._restore_names", failing(RuntimeError))
    with pytest.raises(RuntimeError, match="a bug"):
        run_job(tmp_path, model=conv_model(opset=21), precision="fp32")


def test_a_bug_in_probing_is_not_blamed_on_the_data(tmp_path, monkeypatch):
    monkeypatch.setattr("calibrant_workers.pipeline.stages.sample.Probe.run", failing(KeyError))
    with pytest.raises(KeyError, match="a bug"):
        calibrate(tmp_path, conv_model(), {"x": normal(2, 16, 8, 8)})


def stale():
    model = conv_model()
    model.graph.value_info.append(helper.make_tensor_value_info("r1", onnx.TensorProto.FLOAT, [7]))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    model.graph.node.reverse()
    model.ir_version = 3
    return model


FORGIVEN = {
    "stale": stale,
    "plugin": lambda: small_model("r = Relu(x) p = EfficientNMS_TRT(r) y = Relu(p)"),
    "dead node": lambda: small_model("y = Relu(x) dead = Add(x, i)", i=[1]),
    "no kernel": lambda: small_model("y = Relu(x)", 5),
    "newest opset": lambda: small_model("y = Relu(x)", onnx.defs.onnx_opset_version()),
}


@pytest.mark.parametrize("kind", FORGIVEN)
def test_a_bug_is_not_blamed_on_what_planning_forgives(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("calibrant_workers.graph.normalize.fold_batch_norm", failing(ValueError))
    with pytest.raises(ValueError, match="a bug"):
        run_job(tmp_path, model=FORGIVEN[kind](), precision="fp32")


def test_a_graph_that_a_rewrite_broke_is_not_blamed_on_the_model(tmp_path, monkeypatch):
    def spoil(model):
        model.graph[0].attributes.add(ir.AttrInt64("unheard_of", 1))

    monkeypatch.setattr("calibrant_workers.graph.normalize.fold_batch_norm", spoil)
    with pytest.raises(RuntimeRefusalError, match="unheard_of"):
        run_job(tmp_path, model=conv_model(), precision="fp32")


def test_a_broken_node_is_found_beside_a_plugins(tmp_path):
    model = small_model("k = Constant<size=1>() a = Add(x, k) y = EfficientNMS_TRT(a)", 19)
    error = refusal(tmp_path, model=model, precision="fp32")
    assert (error.code, lacks(error.message, "Constant", "size")) == ("invalid_model", [])


def test_an_operator_whose_name_is_not_text_is_refused(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(conv_model().SerializeToString().replace(b"Relu", b"R\xfflu"))
    error = refusal(tmp_path, model=path, precision="fp32")
    assert (error.code, lacks(error.message, '"r1_node"')) == ("invalid_model", [])


@pytest.mark.parametrize("wrong", ["b", "s"])
def test_a_weight_for_other_channels_than_its_layers_is_named(tmp_path, wrong):
    model = parse_model(
        """g (float[N,2,4,4] x) => (float[N,2,4,4] y) {
            c = Conv(x, w, b) n = BatchNormalization(c, s, s, s, s) y = Relu(n)
        }""",
        19,
        w=normal(2, 2, 1, 1),
        **{name: np.ones(3 if name == wrong else 2, np.float32) for name in "bs"},
    )
    error = refusal(tmp_path, model=model, precision="fp32")
    assert (error.code, lacks(error.message, f'"{wrong}"', "[3]")) == ("invalid_model", [])


@pytest.mark.parametrize("rows", [4, 400])
@pytest.mark.parametrize("in_node", [False, True])
@pytest.mark.parametrize("kept", [None, 8])
def test_a_weight_without_its_values_is_named(tmp_path, rows, in_node, kept):
    model = parse_model(f"g (float[N,{rows}] x) => (float[N,4] y) {{ y = MatMul(x, w) }}", 11)
    weight = numpy_helper.from_array(np.ones((rows, 4), np.float32), "w")
    weight.ClearField("raw_data")
    if kept:
        weight.raw_data = bytes(kept)
    if in_node:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=weight))
    else:
        model.graph.initializer.append(weight)
    error = refusal(tmp_path, model=model, precision="fp32")
    assert (error.code, lacks(error.message, '"w"')) == ("invalid_model", [])
