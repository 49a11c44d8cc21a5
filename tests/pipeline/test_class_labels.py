"""Labels as people give them: each is used rightly, or the job says why not."""

import io
import json

import numpy as np
import onnx
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from calibrant.errors import CalibrantError
from tests.support.colours import COLOURS, colour_model, write_colours
from tests.support.messages import lacks
from tests.support.models import normal, parse_model, write_model
from tests.support.pipeline import calibrate, run_job

LABELS, NAMES = np.arange(48) % 4, ["cat", "dog", "guinea pig", "hen"]
X = normal(48, 32, scale=0.1) + 2 * np.eye(32, dtype="f")[LABELS]
WORDS = np.array(NAMES)[LABELS]


def classifier(width=4, **metadata):
    model = parse_model(
        f"g (float[N,32] x) => (float[N,{width}] y) {{ y = MatMul(x, w) }}", w=np.eye(32, width, dtype="f")
    )
    onnx.helper.set_model_props(model, metadata)
    return model


def scored(tmp_path, labels, model=None, **spec):
    return calibrate(tmp_path, model or classifier(), {"x": X, "label": labels}, precision="fp16", **spec)[0]


def refused(work, *arguments, **spec):
    with pytest.raises(CalibrantError) as raised:
        work(*arguments, **spec)
    return raised.value


def unused(manifest):
    assert manifest.quality.accuracy is None
    (message,) = (each.message for each in manifest.warnings if each.code == "labels_unused")
    return message


HALF = np.arange(48) < 24
SAME = {
    "negative": np.where(HALF, -1, LABELS),
    "nan": np.where(HALF, np.nan, LABELS),
    "blank": np.where(HALF, " ", LABELS.astype(str)),
    "column": LABELS[:, None],
    "row": LABELS[None],
    "one-hot": np.eye(4)[LABELS],
    "bytes": LABELS.astype("S"),
}


@pytest.mark.parametrize("form", SAME)
@pytest.mark.parametrize(
    "quality", [{}, {"min_accuracy": 90}, {"metrics": {"type": "classification", "min": 90}}]
)
def test_only_a_row_without_a_label_is_unlabelled(tmp_path, form, quality):
    manifest = scored(tmp_path, SAME[form], quality=quality)
    assert (manifest.state, manifest.quality.accuracy) == ("succeeded", 100)
    assert [each.value for each in manifest.quality.metrics] == [100] * ("metrics" in quality)


def test_a_shard_without_labels_leaves_the_others_theirs(tmp_path):
    shards = {"x": X[:20]}, {"x": X[20:], "label": LABELS[20:]}
    assert calibrate(tmp_path, classifier(), *shards, precision="fp16")[0].quality.accuracy == 100


@pytest.mark.parametrize(
    ("labels", "code", "fact"),
    [
        (LABELS + 1, "label_mismatch", "count from 1"),
        (np.minimum(LABELS + 1, 3) * (LABELS < 3), "labels_suspect", "numbered from 0"),
        (np.random.default_rng(0).integers(0, 4, 48), "labels_suspect", "chance"),
    ],
)
def test_labels_that_a_classifier_contradicts_are_an_error_where_they_decide(tmp_path, labels, code, fact):
    error = refused(scored, tmp_path, labels)
    assert (error.code, lacks(error.message, fact)) == (code, [])
    assert scored(tmp_path, labels, quality={"min_sqnr_db": 30}).warnings[-1].code.startswith("labels_")
    assert (
        scored(tmp_path, labels, quality={"metrics": {"type": "classification", "against": "float"}}).error
        is None
    )


def test_words_go_by_the_models_names_or_the_jobs(tmp_path):
    id2label = dict(enumerate(NAMES))
    (tmp_path / "names.txt").write_bytes("\r\n".join([*NAMES, ""]).encode("utf-16"))
    (beside := tmp_path / "export").mkdir()
    (beside / "config.json").write_text(json.dumps({"id2label": id2label}))
    shouted = np.char.replace(np.char.upper(WORDS), " ", "_")
    manifests = [
        scored(tmp_path, shouted, class_names=NAMES),
        scored(tmp_path, WORDS, class_names=tmp_path / "names.txt"),
        scored(tmp_path, WORDS, class_names=beside / "config.json"),
        scored(tmp_path, WORDS, classifier(id2label=json.dumps(id2label))),
        scored(tmp_path, WORDS, classifier(names=repr(id2label))),
        scored(tmp_path, WORDS, write_model(classifier(), beside / "model.onnx")),
        scored(tmp_path, LABELS + 1, class_names=["1", "2", "3", "4"]),
    ]
    assert [each.quality.accuracy for each in manifests] == [100] * 7


def test_labels_that_cannot_be_used_are_said_to_be(tmp_path):
    assert not lacks(unused(scored(tmp_path, WORDS)), "word", "class_names")
    assert "class numbers" in unused(scored(tmp_path, LABELS / 7))
    assert "pickled" in unused(scored(tmp_path, WORDS.astype(object)))
    assert "0 to 1" in unused(scored(tmp_path, LABELS, classifier(1)))
    assert "class_names" in refused(scored, tmp_path, WORDS, quality={"min_accuracy": 1}).message
    assert '"hen"' in refused(scored, tmp_path, WORDS, class_names=[*NAMES[:3], "cock"]).message
    assert "3 names" in refused(scored, tmp_path, WORDS, class_names=NAMES[:3]).message


def test_a_blank_cell_costs_a_table_only_that_label(tmp_path):

    def picture(colour):
        Image.new("RGB", (8, 8), colour).save(content := io.BytesIO(), "png")
        return content.getvalue()

    names = list(COLOURS) * 20
    labels = [None] * 40 + ["", *names[41:]]
    table = pyarrow.table({"image": [picture(COLOURS[name]) for name in names], "label": labels})
    pyarrow.parquet.write_table(table, tmp_path / "t.parquet")
    spec = {
        "data": tmp_path / "t.parquet",
        "class_names": list(COLOURS),
        "label_key": "label",
        "preprocess": {},
    }
    assert run_job(tmp_path, model=colour_model(), precision="fp16", **spec)[0].quality.accuracy == 100


def by_folder(tmp_path, held_out, calibration=None, **spec):
    """Each maps a folder's name to its pictures' colour."""
    data = {"eval_data": write_colours(tmp_path / "val", held_out)}
    data |= {"data": write_colours(tmp_path / "train", calibration)} if calibration else {}
    spec = {"model": colour_model(), "precision": "fp16", "label_key": "folder", "preprocess": {}} | spec
    return run_job(tmp_path, **data | spec)[0]


ALL, TWO = {name: name for name in COLOURS}, {"blue": "blue", "red": "red"}


@pytest.mark.parametrize(
    ("held_out", "calibration", "spec"),
    [
        (ALL, None, {}),
        (TWO, ALL, {}),
        (TWO, None, {"class_names": list(COLOURS)}),
        (TWO, None, {"model": colour_model(names=repr(list(COLOURS)))}),
        (ALL, {"2024-01": "red", "2024-02": "blue"}, {}),
        (ALL, {"Red": "red", "Blue": "blue", "": "green"}, {}),
        (ALL | {"Red": "red"}, None, {"class_names": list(COLOURS)}),
        ({"0": "blue", "2": "red"}, None, {}),
        ({"1": "blue", "2": "green", "3": "red"}, None, {}),
        ({"blue/day": "blue", "blue/night": "blue", "green/day": "green", "red/day": "red"}, None, {}),
        (ALL, None, {"quality": {"metrics": {"type": "classification", "min": 99}}}),
    ],
)
def test_class_folders_get_the_right_numbers(tmp_path, held_out, calibration, spec):
    assert by_folder(tmp_path, held_out, calibration, **spec).quality.accuracy == 100


@pytest.mark.parametrize(
    ("held_out", "calibration", "fact"),
    [
        (TWO, None, "3 classes"),
        (TWO, {"april": "red"}, "3 classes"),
        (TWO | {"Red": "red"}, None, "spelling"),
        (ALL | {"": "red"}, None, "no class's folder"),
        ({"10": "red", "8": "blue", "9": "green"}, None, "sorted order"),
    ],
)
def test_or_else_an_error(tmp_path, held_out, calibration, fact):
    error = refused(by_folder, tmp_path, held_out, calibration)
    assert (error.code, lacks(error.message, fact)) == ("label_mismatch", [])


def test_folders_without_label_key_get_a_hint(tmp_path):
    assert "label_key: folder" in unused(by_folder(tmp_path, ALL, label_key=None))
