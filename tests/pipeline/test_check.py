import json

import onnx
import pytest

from calibrant.cli import main
from calibrant_workers.engines.library import Library
from calibrant_workers.evaluation.metrics.base import Signature
from calibrant_workers.graph.support import INTEGER_OPS, UNSUPPORTED_OPS
from calibrant_workers.planning.tasks import as_flag, certain_tasks
from calibrant_workers.signature import OutputSpec, TensorSpec
from tests.support.messages import lacks
from tests.support.models import conv_model, normal, parse_model, write_model
from tests.support.pipeline import calibrate, write_shards


def test_it_says_what_is_quantized_what_stays_float_and_what_is_refused(tmp_path, capsys):
    model = parse_model(
        "g (float[N,16,8,8] x) => (float[N,16] y) { a = Conv(x, w) b = Conv(a, w) y = Det(b) }",
        11,
        w=normal(16, 16, 3, 3),
    )
    path = str(write_model(model, tmp_path / "model.onnx"))

    assert main(["check", path, "--keep-float", "b_*", "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert [layer["node"] for layer in found["quantized"]] == ["a_node"]
    assert list(found["float_layers"]) == ["b_node"]
    assert [refusal["node"] for refusal in found["refused"]] == ["y_node"]

    assert main(["check", path]) == 1
    out, err = capsys.readouterr()
    assert not lacks(out, "refuse", "y_node", "Det") + lacks(err, "error: ", "y_node")


@pytest.mark.parametrize(("channels", "status", "said"), [(16, 0, "fit the model"), (3, 1, "calib/000.npz")])
def test_it_tries_the_data(tmp_path, capsys, channels, status, said):
    path = write_model(conv_model(), tmp_path / "model.onnx")
    data = write_shards(tmp_path / "calib", {"x": normal(2, channels, 8, 8)})
    assert main(["check", str(path), "--data", str(data)]) == status
    assert said in "".join(capsys.readouterr())


@pytest.mark.parametrize(("gpu", "status"), [("t4", 1), ("rtx3080", 0)])
@pytest.mark.parametrize(
    ("graph", "dtype"),
    [
        ("g (double[N,8] x) => (double[N,8] y) { y = MatMul(x, w) }", "float64"),
        (
            """g (float16[8,8] x) => (float[8,8] y) {
                h = MatMul(x, w)  wide = Cast<to=1>(h)  y = MatMul(wide, wide) }""",
            "float16",
        ),
    ],
)
def test_products_that_stay_wide_are_refused_where_they_cannot_be_built(
    tmp_path, capsys, graph, dtype, gpu, status
):
    model = parse_model(graph, w=normal(8, 8).astype(dtype))
    assert main(["check", str(write_model(model, tmp_path / "model.onnx")), "--target", gpu]) == status
    assert ("float32" in capsys.readouterr().err) == status


def test_no_operator_is_refused_that_the_real_parser_knows():
    library = Library("tensorrt-rtx")
    builder = library.trt.Builder(library.logger)
    network = builder.create_network(0)
    parser = library.trt.OnnxParser(network, library.logger)
    known = {schema.name for schema in onnx.defs.get_all_schemas() if parser.supports_operator(schema.name)}
    assert "Conv" in known
    assert known.isdisjoint(UNSUPPORTED_OPS | INTEGER_OPS)


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("--min-accuracy 90", "gate_uncheckable"),
        ("--metric ctc", "metric_mismatch"),
        ("--target v100 --runtime tensorrt-rtx", "unsupported_target"),
    ],
)
def test_it_refuses_what_a_job_would(tmp_path, capsys, flags, code):
    path = write_model(conv_model(), tmp_path / "model.onnx")
    data = write_shards(tmp_path / "calib", {"x": normal(2, 16, 8, 8)})
    assert main(["check", str(path), "--data", str(data), "--json", *flags.split()]) == 1
    assert json.loads(capsys.readouterr().out)["error"]["code"] == code


PICTURES, TOKENS = {"dtype": "float32", "shape": ["N", 3, 64, 64]}, {"dtype": "int64", "shape": ["N", "T"]}


SOUND, CACHE = {"dtype": "float32", "shape": ["N", "T"]}, {"dtype": "float32", "shape": ["N", 3, "P", 64]}
JOINED = {"parts": ["boxes", "scores"]}


@pytest.mark.parametrize(
    ("given", "shapes", "more", "suggested"),
    [
        ({"x": PICTURES}, {"y": ["N", 1000]}, {}, "classification"),
        ({"x": PICTURES}, {"y": ["N", 7]}, {"last_op": "Softmax"}, "classification"),
        ({"x": PICTURES}, {"y": ["N", 7]}, {}, None),
        ({"x": PICTURES}, {"probs": ["N", 7]}, {"last_op": "Sigmoid"}, None),
        ({"x": PICTURES}, {"logits": ["N", 21, 64, 64]}, {}, "segmentation"),
        ({"x": PICTURES}, {"y": ["N", 3, 128, 128]}, {}, None),
        ({"x": PICTURES}, {"y": ["N", 40, 97]}, {}, None),
        ({"x": PICTURES}, {"y": ["N", 84, 8400]}, JOINED, "detection,format=yolo"),
        ({"x": PICTURES}, {"y": ["N", 25200, 85]}, JOINED, "detection,format=yolov5"),
        ({"x": PICTURES}, {"y": ["N", 197, 1024]}, {}, None),
        (
            {"x": PICTURES},
            {"logits": ["N", 100, 92], "pred_boxes": ["N", 100, 4]},
            {},
            "detection,format=detr",
        ),
        ({"x": TOKENS}, {"sentence_embedding": ["N", 384]}, {}, "embedding"),
        ({"x": TOKENS}, {"y": ["N", 384]}, {}, None),
        (
            {"x": TOKENS, "past": CACHE},
            {"logits": ["N", "T", 49152], "present": ["N", 3, "Q", 64]},
            {},
            "tokens",
        ),
        ({"input_values": SOUND}, {"logits": ["N", "S", 32]}, {}, "ctc"),
        ({"mel": {"dtype": "float32", "shape": ["N", 80, 1, "T"]}}, {"wave": ["N", 1, 1, "S"]}, {}, None),
        ({"mel": {"dtype": "float32", "shape": ["N", 80, "T"]}}, {"wave": ["N", 1, "S"]}, {}, None),
    ],
)
def test_a_task_is_inferred_only_where_it_is_certain(given, shapes, more, suggested):
    outputs = [OutputSpec(name=name, dtype="float32", shape=shape, **more) for name, shape in shapes.items()]
    tasks = certain_tasks(
        Signature([TensorSpec(name=name, **each) for name, each in given.items()], outputs), {}
    )
    assert list(map(as_flag, tasks)) == [f"--metric {suggested},max_drop=1"] * bool(suggested)


@pytest.mark.parametrize("output", ["logits", "y"])
def test_the_suggestion_is_shown(tmp_path, capsys, output):
    model = parse_model(
        f"g (float[N,32] x) => (float[N,32] {output}) {{ {output} = MatMul(x, w) }}", w=normal(32, 32)
    )
    assert main(["check", str(write_model(model, tmp_path / "model.onnx"))]) == 0
    assert ("--metric classification" in capsys.readouterr().out) == (output == "logits")


def test_many_outputs_are_summarised(tmp_path, capsys):
    names = [f"present_{number}_key" for number in range(60)]
    outputs, nodes = (
        separator.join(form.format(name) for name in names)
        for separator, form in ((", ", "float[N,32] {}"), (" ", "{} = MatMul(x, w)"))
    )
    model = parse_model(f"g (float[N,32] x) => ({outputs}) {{ {nodes} }}", w=normal(32, 32))
    assert main(["check", str(write_model(model, tmp_path / "model.onnx"))]) == 0
    assert "present_0_key and 59 like it" in capsys.readouterr().out
    quality = {"min_sqnr_db": 120, "min_quantized_share": 1}
    message = calibrate(tmp_path, model, {"x": normal(4, 32)}, quality=quality)[0].error.message
    assert ("and 56 more" in message, len(message) < 1000) == (True, True)
