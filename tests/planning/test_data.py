"""Which files are shards, and what planning says of those that do not fit."""

import numpy as np
import pytest
from PIL import Image

from calibrant.errors import CalibrantError
from tests.support.models import conv_model, normal, parse_model
from tests.support.pipeline import calibrate, read_ranges, refusal, run_job, write_shards

X = normal(8, 16, 8, 8)


def test_stray_files_and_mixed_formats_give_the_ranges_of_clean_shards(tmp_path):
    folder = write_shards(
        tmp_path / "messy", {"arr_0": np.float64(X[:3])}, {"x": X[3:7], "ids": np.arange(4)}
    )
    np.save(folder / "last.npy", X[7])
    np.save(folder / "labels.npy", np.arange(8))
    for name in ("mean", "std", "classes"):
        np.save(folder / f"{name}.npy", normal(16))
    Image.new("RGB", (8, 8)).save(folder / "preview.png")
    for name, text in {"README.md": "hi", "meta.json": "{}", ".DS_Store": "", "x.npz.tmp": ""}.items():
        (folder / name).write_text(text)
    manifest, messy = run_job(tmp_path, model=conv_model(), data=folder, method="max")
    _, clean = calibrate(tmp_path, conv_model(), {"x": X})

    assert read_ranges(messy)["x"] == read_ranges(clean)["x"]
    assert manifest.provenance["calibration"]["shards"] == 3
    assert "stray_files" in {warning.code for warning in manifest.warnings}


def test_a_folder_of_pictures_calibrates_as_the_spec_declares(tmp_path):
    (tmp_path / "pictures" / "cats").mkdir(parents=True)
    for level in (51, 102, 204):
        Image.new("RGB", (20, level), (level, 0, 0)).save(tmp_path / "pictures" / "cats" / f"{level}.png")
    (tmp_path / "pictures" / "annotations.json").write_text('[{"id": 1}]')
    model = parse_model(
        "g (float[N,3,8,8] x) => (float[N,16,6,6] y) { y = Conv(x, w) }", w=normal(16, 3, 3, 3)
    )
    job = {"model": model, "data": tmp_path / "pictures", "method": "max"}

    assert "declare `preprocess`" in refusal(tmp_path, **job).message
    x = read_ranges(run_job(tmp_path, **job, preprocess={"resize": "crop", "mean": 0.25, "std": 0.5})[1])["x"]
    assert (x["count"], x["min"], x["max"]) == (3 * 192, -0.5, pytest.approx(1.1))


def test_labels_give_accuracy_and_a_wrong_key_is_refused(tmp_path):
    model = parse_model("g (float[N,16] x) => (float[N,16] y) { y = MatMul(x, w) }", w=np.eye(16, dtype="f"))
    shard = {"x": np.eye(16, dtype="f"), "truth": np.arange(16) % 12}
    assert calibrate(tmp_path, model, shard, label_key="truth")[0].quality.accuracy == 75
    with pytest.raises(CalibrantError, match='label_key is "target"'):
        calibrate(tmp_path, model, shard, label_key="target")


@pytest.mark.parametrize("field", ["data", "eval_data"])
def test_data_that_does_not_fit_is_refused_at_planning(tmp_path, field):
    good = write_shards(tmp_path / "good", {"x": X})
    bad = write_shards(tmp_path / "bad", {"x": X}, {"x": X.transpose(0, 2, 3, 1)})
    assert refusal(tmp_path, model=conv_model(), **{"data": good, field: bad}).message == (
        'shard bad/001.npz: input "x" is [8, 8, 8, 16] but the model takes [N, 16, 8, 8]; '
        "the data looks channels-last"
    )


@pytest.mark.parametrize(
    ("files", "code"),
    [
        (None, "no_data"),
        ([], "no_data"),
        (["notes.txt"], "no_data"),
        (["a.npz", "b.npz"], "unreadable_shard"),
    ],
)
def test_having_no_usable_data_is_said(tmp_path, files, code):
    (tmp_path / "calib").mkdir()
    for name in files or ():
        (tmp_path / "calib" / name).write_text("text")
    data = None if files is None else tmp_path / "calib"
    assert refusal(tmp_path, model=conv_model(), data=data).code == code


def test_evaluation_shards_that_also_calibrate_are_not_held_out(tmp_path):
    data = write_shards(tmp_path / "calib", {"x": X}, {"x": -X})
    manifest, _ = run_job(tmp_path, model=conv_model(), data=data, eval_data=data / "001.npz", method="max")
    assert "not_held_out" in {warning.code for warning in manifest.warnings}
    assert not manifest.quality.held_out


def test_a_missing_model_and_an_unknown_output_are_named(tmp_path):
    assert "lost.onnx" in refusal(tmp_path, model=tmp_path / "lost.onnx").message
    error = refusal(tmp_path, model=conv_model(), precision="fp16", quality={"outputs": {"yy": {}}})
    assert error.message == 'quality.outputs names "yy", but the model gives "y"'
