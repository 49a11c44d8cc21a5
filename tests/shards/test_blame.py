"""Damage leaves a shard or a sample out. A bug in reading it does not."""

import io
import json
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image

from calibrant.errors import CalibrantError
from calibrant_workers.shards.errors import UnreadableShard
from tests.shards.test_formats import FORMATS, IMAGE, X, npy_bytes, tar_bytes

OPTIONS = {"preprocess": {}}


def png_bytes():
    file = io.BytesIO()
    Image.new("RGB", (5, 4)).save(file, "PNG")
    return file.getvalue()


SHARDS = {name: write(X) for name, write in FORMATS.items()} | {
    "p.png": png_bytes(),
    "pictures.tar": tar_bytes({"0.png": png_bytes()}),
}


@pytest.mark.parametrize("kind", [ValueError, TypeError, RuntimeError, KeyError, EOFError, OSError])
@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("s.npz", "values.convert"),
        ("s.npz", "fitting.Layout._as_rows"),
        ("s.npz", "formats.npz._StoredArray.fill"),
        ("packed.npz", "formats.npy.Header"),
        ("s.safetensors", "formats.safetensors._column"),
        ("s.json", "formats.npy.from_bytes"),
        ("s.tar", "formats.npy.from_bytes"),
        ("s.tar", "formats.archive._Wanted.__call__"),
        ("s.zip", "formats.archive._decode"),
        ("p.png", "pictures._check_pixels"),
        ("pictures.tar", "pictures.PictureDecoder._normalise"),
    ],
)
def test_a_bug_is_not_taken_for_damage(read, tmp_path, monkeypatch, name, function, kind):
    def fail(*arguments):
        raise kind("a bug")

    monkeypatch.setattr(f"calibrant_workers.shards.{function}", fail)
    (tmp_path / name).write_bytes(SHARDS[name])
    with pytest.raises(kind, match="a bug"):
        read(tmp_path / name, OPTIONS, x=IMAGE)


@pytest.mark.parametrize("name", SHARDS)
def test_damage_is_not_taken_for_a_bug(read, tmp_path, name):
    random = np.random.default_rng(0)
    for _ in range(40):
        content = bytearray(SHARDS[name])
        content[random.integers(-100, 200) % len(content)] = random.integers(256)  # Where headers are.
        (tmp_path / name).write_bytes(content)
        with suppress(CalibrantError):
            read(tmp_path / name, OPTIONS, x=IMAGE)


@pytest.mark.parametrize(
    "entry",
    [
        None,
        {"dtype": "F32", "shape": [1]},
        {"dtype": [], "shape": [1], "data_offsets": [0, 4]},
        {"dtype": "F32", "shape": [None], "data_offsets": [0, 4]},
        {"dtype": "F32", "shape": [1], "data_offsets": [0.0, 4]},
        {"dtype": "F32", "shape": [1] * 70, "data_offsets": [0, 4]},
        {"dtype": "F32", "shape": [0, *[2**20] * 4], "data_offsets": [0, 0]},
    ],
)
def test_a_header_of_sound_json_can_be_damaged(read, tmp_path, entry):
    header = json.dumps({"x": entry}).encode()
    (tmp_path / "s.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    with pytest.raises(UnreadableShard):
        read(tmp_path / "s.safetensors", x=("float32", None))


def test_a_class_number_too_large_leaves_its_sample_out(read, tmp_path):
    files = {"0.npy": npy_bytes(X[0]), "0.cls": b"9" * 30, "1.npy": npy_bytes(X[1])}
    (tmp_path / "s.tar").write_bytes(tar_bytes(files))
    assert [index for index, _ in read(tmp_path / "s.tar", x=IMAGE).stream.left_out] == [0]
