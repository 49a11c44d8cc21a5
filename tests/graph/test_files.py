import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from calibrant.errors import CalibrantError
from calibrant_workers.graph import files
from calibrant_workers.graph.files import load_model, save_model
from tests.support.models import conv_model, default_weight_model, normal, run_model, write_model

X = normal(2, 16, 8, 8)


def save_external(folder, location="weights.bin", **options):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "model.onnx"
    onnx.save(conv_model(), path, save_as_external_data=True, location=location, size_threshold=0, **options)
    return path


def relocate(path, location):
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        next(entry for entry in tensor.external_data if entry.key == "location").value = location
    path.write_bytes(model.SerializeToString())


def assert_same_results(path):
    np.testing.assert_array_equal(run_model(path, x=X), run_model(conv_model(), x=X))


def test_a_saved_model_has_the_same_weights_for_onnx_itself(tmp_path):
    save_model(load_model(write_model(conv_model(), tmp_path / "in.onnx")), tmp_path / "out.onnx")

    saved = onnx.load(tmp_path / "out.onnx")
    onnx.checker.check_model(saved, full_check=True)
    assert {t.name: t.raw_data for t in saved.graph.initializer} == {
        t.name: t.raw_data for t in conv_model().graph.initializer
    }


def test_weights_stored_as_lists_of_floats_are_read(tmp_path):
    model = conv_model()
    for tensor in model.graph.initializer:
        tensor.float_data.extend(numpy_helper.to_array(tensor).ravel())
        tensor.ClearField("raw_data")
    save_model(load_model(write_model(model, tmp_path / "in.onnx")), tmp_path / "out.onnx")
    assert_same_results(tmp_path / "out.onnx")


def test_a_model_can_be_saved_over_its_own_file_and_outlives_it(tmp_path):
    path = write_model(conv_model(), tmp_path / "model.onnx")
    model = load_model(path)
    save_model(model, path)
    path.unlink()
    save_model(model, path)
    assert_same_results(path)


@pytest.mark.parametrize("one_file", [True, False])
def test_external_weights_are_drawn_in(tmp_path, one_file):
    path = save_external(tmp_path / "in", all_tensors_to_one_file=one_file)
    save_model(load_model(path), tmp_path / "out" / "model.onnx")
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["model.onnx"]
    assert_same_results(tmp_path / "out" / "model.onnx")


def test_a_model_too_large_for_one_file_gets_a_side_file(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SINGLE_FILE_BYTES", 10_000)
    path = tmp_path / "large.onnx"
    save_model(load_model(write_model(conv_model(), tmp_path / "in.onnx")), path)
    save_model(load_model(path), path)

    assert path.stat().st_size < 2000 < (tmp_path / "large.onnx.data").stat().st_size
    assert_same_results(path)


@pytest.mark.parametrize("location", ["./data/w.bin", "data\\w.bin"])
def test_side_files_may_be_in_a_subfolder(tmp_path, location):
    (tmp_path / "data").mkdir()
    path = save_external(tmp_path, "data/w.bin")
    relocate(path, location)
    save_model(load_model(path), tmp_path / "out.onnx")
    assert_same_results(tmp_path / "out.onnx")


@pytest.mark.parametrize("location", ["../w.bin", "a/../../w.bin", "..\\w.bin", "{root}/w.bin", "link.bin"])
def test_side_files_cannot_leave_the_folder(tmp_path, location):
    path = save_external(tmp_path / "model")
    (path.parent / "weights.bin").rename(tmp_path / "w.bin")
    (path.parent / "link.bin").symlink_to(tmp_path / "w.bin")
    relocate(path, location.format(root=tmp_path))
    with pytest.raises(CalibrantError, match="outside"):
        load_model(path)


def test_a_functions_default_weight_is_a_side_file_like_any_other(tmp_path):
    path = write_model(default_weight_model("w.bin"), tmp_path / "in" / "model.onnx")
    (tmp_path / "in/w.bin").write_bytes(np.float32([1, 2, 3, 4]).tobytes())
    save_model(load_model(path), tmp_path / "out.onnx")
    assert run_model(tmp_path / "out.onnx", x=np.ones((1, 4), np.float32))[0].tolist() == [[0, -1, -2, -3]]

    path.write_bytes(default_weight_model("../in/w.bin").SerializeToString())
    with pytest.raises(CalibrantError) as raised:
        load_model(path)
    assert raised.value.code == "unsafe_path"


def test_a_snapshot_of_links_into_one_folder_of_blobs_loads(tmp_path):
    save_external(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for number, name in enumerate(["model.onnx", "weights.bin"]):
        (tmp_path / "snapshot" / name).symlink_to(
            (tmp_path / "blobs" / name).rename(tmp_path / f"blobs/{number}")
        )
    save_model(load_model(tmp_path / "snapshot" / "model.onnx"), tmp_path / "out.onnx")
    assert_same_results(tmp_path / "out.onnx")


def test_a_short_side_file_is_named(tmp_path):
    path = save_external(tmp_path)
    (tmp_path / "weights.bin").write_bytes(bytes(100))
    with pytest.raises(CalibrantError, match=r'"weights\.bin".* 100\b') as raised:
        load_model(path)
    assert raised.value.code == "invalid_model"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04" + bytes(100), "zip archive.*export"),
        (b"<!DOCTYPE html><html></html>", "web page"),
        (conv_model().SerializeToString()[:5000], "cut short"),
        (b"\x08\x09", "no graph"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_model_is_explained(tmp_path, content, cause):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(CalibrantError, match=f"^net.onnx.*{cause}") as raised:
        load_model(tmp_path / "model.onnx", name="net.onnx")
    assert raised.value.code == "invalid_model"
