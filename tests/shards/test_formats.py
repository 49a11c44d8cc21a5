import base64
import gzip
import io
import json
import pickle
import tarfile
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from calibrant.errors import CalibrantError
from calibrant.spec.data import DataOptions
from calibrant_workers.shards.errors import UnreadableShard
from calibrant_workers.shards.formats import archive, npz
from calibrant_workers.shards.reader import ShardReader
from calibrant_workers.signature import TensorSpec
from tests.support.models import normal

IMAGE = ("float32", ["N", 3, 4, 5])
X = normal(10, 3, 4, 5)


def npy_bytes(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def npz_bytes(save=np.savez, **arrays):
    file = io.BytesIO()
    save(file, **arrays)
    return file.getvalue()


def tar_bytes(files, mode="w"):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as packed:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            packed.addfile(member, io.BytesIO(content))
    return file.getvalue()


def zip_bytes(files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as packed:
        for name, content in files.items():
            packed.writestr(name, content)
    return file.getvalue()


def polygraphy_text(x, encode=npy_bytes):
    batches = [
        {
            "x": {
                "array": base64.b64encode(encode(x[start : start + 3])).decode(),
                "polygraphy_class": "ndarray",
            }
        }
        for start in range(0, len(x), 3)
    ]
    return json.dumps(batches, indent=4)


def samples(x, suffix=".npy", encode=npy_bytes):
    return {f"./set.v1/{index:04}{suffix}": encode(sample) for index, sample in enumerate(x)}


FORMATS = {
    "s.npz": lambda x: npz_bytes(x=x),
    "packed.npz": lambda x: npz_bytes(np.savez_compressed, x=x),
    "s.npy": npy_bytes,
    "fortran.npy": lambda x: npy_bytes(np.asfortranarray(x)),
    "really-npz.npy": lambda x: npz_bytes(x=x),
    "no-suffix": npy_bytes,
    "s.safetensors": lambda x: safetensors.numpy.save({"a": np.arange(3), "x": x}, {"by": "me"}),
    "s.json": lambda x: polygraphy_text(x).encode(),
    "windows.json": lambda x: polygraphy_text(x).replace("\n", "\r\n").encode("utf-8-sig"),
    "wide.json": lambda x: polygraphy_text(x).encode("utf-16"),
    "early.json": lambda x: polygraphy_text(x, lambda batch: npz_bytes(arr_0=batch)).encode(),
    "s.tar": lambda x: tar_bytes({"README.md": b"", "._0000.npy": b"junk"} | samples(x)),
    "named.tar.gz": lambda x: tar_bytes(samples(x, ".x.npy"), "w:gz"),
    "of-npz.tar": lambda x: tar_bytes(samples(x, ".npz", lambda sample: npz_bytes(x=sample[None]))),
    "s.zip": lambda x: zip_bytes(samples(x)),
    "dotted.tar": lambda x: tar_bytes({f"take.1.{i}.npz": npz_bytes(x=s) for i, s in enumerate(x)}),
    "with-mean.zip": lambda x: zip_bytes(
        {f"{i}_label_2.npy": npy_bytes(s) for i, s in enumerate(x)} | {"mean.npy": npy_bytes(x[0])}
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_batches(read, tmp_path, name):
    (tmp_path / name).write_bytes(FORMATS[name](X))
    reading = read(tmp_path / name, {"batch_size": 4}, x=IMAGE)
    assert reading.sizes == [4, 4, 2]
    np.testing.assert_array_equal(reading["x"], X, strict=True)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("kept", [0, 0.01, 0.5])
def test_a_file_cut_short_is_unreadable(read, tmp_path, name, kept):
    content = FORMATS[name](X)
    (tmp_path / name).write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(UnreadableShard, match=f"^shard {name}: ") as raised:
        read(tmp_path / name, x=IMAGE)
    assert raised.value.code == "unreadable_shard"


def test_one_file_of_a_sample_never_hides_another(read, tmp_path):
    (tmp_path / "s.tar").write_bytes(tar_bytes({f"cat.{side}.npz": npz_bytes(x=X[0]) for side in "ab"}))
    with pytest.raises(CalibrantError, match=r'"cat\.a\.npz".*"cat\.b\.npz".*stem') as raised:
        read(tmp_path / "s.tar", x=IMAGE)
    assert raised.value.code == "data_mismatch"


def test_a_npy_for_each_input_is_told_to_become_one_file(read, tmp_path):
    np.save(tmp_path / "x.npy", X)
    with pytest.raises(CalibrantError, match=r"x\.npy.*2 inputs.*one file") as raised:
        read(tmp_path / "x.npy", x=IMAGE, y=IMAGE)
    assert raised.value.code == "data_mismatch"


@pytest.mark.parametrize("name", ["s.npz", "packed.npz", "s.npy", "s.safetensors", "s.json", "s.tar"])
def test_a_shard_streams(tmp_path, name):
    x = np.zeros((384, 2**14), np.float32)
    (tmp_path / name).write_bytes(FORMATS[name](x))
    reader = ShardReader(
        [TensorSpec(name="x", dtype="float32", shape=["N", 2**14])], DataOptions(batch_size=4)
    )
    tracemalloc.start()
    try:
        count = sum(batch.samples for batch in reader.read(tmp_path / name, name))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == len(x)
    assert peak < x.nbytes / 3


def test_bfloat16_is_widened(read, tmp_path):
    narrow = X.astype(ml_dtypes.bfloat16)
    safetensors.numpy.save_file({"x": narrow}, tmp_path / "s.safetensors")
    np.testing.assert_array_equal(read(tmp_path / "s.safetensors", x=IMAGE)["x"], np.float32(narrow))


def test_a_tar_has_labels_lengths_that_differ_and_a_damaged_sample(read, tmp_path):
    files = {}
    for index, length in enumerate([3, 3, 5, 3, 5]):
        files[f"{index}.ids.npy"] = b"junk" if index == 3 else npy_bytes(np.arange(length))
        files |= {f"{index}.cls": b"%d\n" % (index + 10), f"{index}.json": b"{}"}
    (tmp_path / "s.tar").write_bytes(tar_bytes(files))
    reading = read(tmp_path / "s.tar", ids=("int64", ["N", "T"]))

    assert [batch.arrays["ids"].shape for batch in reading.batches] == [(2, 3), (2, 5)]
    assert reading.labels == [10, 11, 12, 14]
    assert [index for index, _ in reading.stream.left_out] == [3]


class Trap:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return self.marker.touch, ()


@pytest.mark.parametrize("name", ["s.npz", "s.npy", "s.tar", "s.json", "raw.npy", "torch.json"])
def test_nothing_is_unpickled(read, tmp_path, name):
    trap = np.array([Trap(tmp_path / "sprung")], object)
    tensor = {"tensor": base64.b64encode(pickle.dumps(trap)).decode(), "polygraphy_class": "torch.Tensor"}
    others = {
        "raw.npy": pickle.dumps(trap),
        "torch.json": json.dumps([{"x": tensor}]).encode(),
        "s.tar": tar_bytes({"0.npy": npy_bytes(trap), "0.pyd": pickle.dumps(trap)}),
    }
    (tmp_path / name).write_bytes(others.get(name) or FORMATS[name](trap))
    with pytest.raises(CalibrantError, match="pickled"):
        read(tmp_path / name, x=IMAGE)
    assert not (tmp_path / "sprung").exists()


def test_a_shard_that_unpacks_past_the_limit_is_refused(read, tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "MAX_UNPACKED_BYTES", 1000)
    (tmp_path / "s.npz").write_bytes(FORMATS["packed.npz"](X))
    with pytest.raises(CalibrantError, match="over the limit") as raised:
        read(tmp_path / "s.npz", x=IMAGE)
    assert raised.value.code == "shard_too_large"


@pytest.mark.parametrize("kind", [tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE, tarfile.XGLTYPE])
def test_a_huge_header_in_a_small_archive_is_refused_unread(tmp_path, kind):
    member = tarfile.TarInfo("header")
    member.type, member.size = kind, 256 << 20
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(member.tobuf()) + gzip.compress(bytes(1 << 20)) * 256)
    reader = ShardReader([TensorSpec(name="x", dtype="float32", shape=["N", 4])], DataOptions())
    tracemalloc.start()
    try:
        with pytest.raises(CalibrantError, match="over 16 KiB"):
            list(reader.read(tmp_path / "a.tar.gz", "a.tar.gz"))
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["s.tar.gz", "s.zip", "inner.tar"])
def test_many_large_files_of_one_stem_are_refused_before_they_are_held(read, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(archive, "MAX_SAMPLE_BYTES", 2 << 20)
    zeros = np.zeros(1 << 20, np.uint8)
    files = {f"0.k{number}.npy": npy_bytes(zeros) for number in range(24)}
    if kind == "inner.tar":
        files = {f"0.k{n}.npz": npz_bytes(np.savez_compressed, **{f"k{n}": zeros}) for n in range(24)}
    (path := tmp_path / kind).write_bytes(zip_bytes(files) if kind == "s.zip" else tar_bytes(files, "w:gz"))
    tracemalloc.start()
    try:
        with pytest.raises(CalibrantError) as raised:
            read(path, x=IMAGE)
        assert (raised.value.code, tracemalloc.get_traced_memory()[1] < 6 << 20) == ("shard_too_large", True)
    finally:
        tracemalloc.stop()
