"""Shards read from a real MinIO without a copy on disk."""

import hashlib
import random
import tempfile

import numpy as np
import pytest

from calibrant.errors import CalibrantError, TransientError
from calibrant.sources import ranged_file
from calibrant.sources.reader import Sources
from calibrant.spec import JobSpec, uris
from calibrant.spec.data import DataOptions
from calibrant.store import open_store
from calibrant.system.settings import Settings
from calibrant_workers.planning.data import DataSurvey
from calibrant_workers.shards.errors import UnreadableShard
from calibrant_workers.shards.formats import zipped
from calibrant_workers.shards.reader import ShardReader
from calibrant_workers.signature import TensorSpec
from tests.shards.test_formats import FORMATS, npy_bytes, npz_bytes, samples, zip_bytes
from tests.support.fleet import small_disk
from tests.support.models import conv_model, normal
from tests.support.pipeline import InProcessJob
from tests.support.relay import Relay

X = normal(96, 16, 8, 8)
READER = ShardReader(
    [TensorSpec(name="x", dtype="float32", shape=["N", 16, 8, 8])], DataOptions(batch_size=4)
)
MAIN_FORMATS = ["s.npz", "packed.npz", "s.npy", "s.safetensors", "s.json", "s.tar", "named.tar.gz", "s.zip"]


class Remote:
    def __init__(self, store, relay, scratch):
        self.store, self.relay, self.scratch = store, relay, scratch
        self.sources = Sources(store, Settings())

    def put(self, name, content, *, upload=False):
        address = uris.UploadAddress(hashlib.sha256(content).hexdigest(), name)
        self.key = address.key if upload else f"in/{name}"
        self.store.write(self.key, content)
        source = self.sources.pin(address.uri if upload else f"store://{self.key}")
        self.relay.requests.clear()
        return source

    def read(self, source, midway=lambda: None):
        arrays = []
        with self.sources.open(source, self.scratch) as file:
            for batch in READER.read(file, source.name):
                arrays.append(batch.arrays["x"])
                if len(arrays) == 2:
                    midway()
        return np.concatenate(arrays)

    def bytes_asked(self):
        ranges = (headers["Range"].removeprefix("bytes=").split("-") for *_, headers in self.relay.requests)
        return sum(int(last) + 1 - int(first) for first, last in ranges)


@pytest.fixture
def remote(minio_server, bucket, monkeypatch, tmp_path):
    """Sizes are scaled down, so that X is six times what is held."""
    monkeypatch.setattr(ranged_file, "AHEAD_BYTES", 1 << 16)
    monkeypatch.setattr(ranged_file, "PART_BYTES", 1 << 14)
    monkeypatch.setattr(ranged_file, "_LEAST_BYTES", 1 << 13)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    with Relay(minio_server.port) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
        yield Remote(open_store(f"s3://{bucket}"), relay, tmp_path / "scratch")


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_streams_and_is_fetched_about_once(remote, name, monkeypatch, tmp_path):
    if name != "fortran.npy":
        monkeypatch.delattr(tempfile, "TemporaryFile")
    source = remote.put(name, FORMATS[name](X))
    (tmp_path / name).write_bytes(FORMATS[name](X))
    local = [batch.arrays["x"] for batch in READER.read(tmp_path / name, name)]
    np.testing.assert_array_equal(remote.read(source), np.concatenate(local), strict=True)
    assert not remote.scratch.exists()
    assert remote.bytes_asked() < 1.3 * source.size
    assert {headers["If-Match"] for *_, headers in remote.relay.requests} == {f'"{source.version}"'}


@pytest.mark.parametrize("upload", [False, True])
@pytest.mark.parametrize("name", MAIN_FORMATS)
def test_a_small_shard_costs_one_request(remote, name, upload):
    assert len(remote.read(remote.put(name, FORMATS[name](X[:1]), upload=upload))) == 1
    assert len(remote.relay.requests) == 1


def test_a_zip_stored_in_another_order_is_read_in_that_of_its_names(remote, monkeypatch):
    monkeypatch.setattr(zipped, "_HEADER_BYTES", 100)
    files, announced = list(samples(X).items()), []
    random.Random(0).shuffle(files)
    monkeypatch.setattr(ranged_file.RangedFile, "expect", lambda *span: announced.append(span))
    np.testing.assert_array_equal(remote.read(remote.put("s.zip", zip_bytes(dict(files)))), X)
    assert len(announced) > len(X) / 2


@pytest.mark.parametrize("name", MAIN_FORMATS)
@pytest.mark.parametrize("after", [0, 1, 3])
def test_an_outage_is_not_blamed_on_the_shard(remote, name, after):
    source = remote.put(name, FORMATS[name](X))
    remote.relay.faults += [None] * after + [503] * 500
    with pytest.raises(TransientError) as raised:
        remote.read(source)
    assert raised.value.code == "store_unavailable"


def test_a_fault_that_a_parser_takes_for_damage_is_still_the_stores(remote, monkeypatch):
    source = remote.put("s.tar", FORMATS["s.tar"](X))

    def fail(start, stop):
        if start:
            raise RuntimeError("can't start new thread")
        return FORMATS["s.tar"](X)[:stop]

    monkeypatch.setattr(remote.store, "range_reader", lambda *_: fail)
    with pytest.raises(RuntimeError, match="thread"):
        remote.read(source)


@pytest.mark.parametrize("name", ["s.npz", "packed.npz", "s.tar", "s.zip"])
@pytest.mark.parametrize("is_removed", [False, True])
def test_a_shard_replaced_while_it_is_read_is_not_a_bad_one(remote, name, is_removed):
    source = remote.put(name, FORMATS[name](X))

    def change():
        remote.store.delete(remote.key) if is_removed else remote.store.write(remote.key, FORMATS[name](-X))

    with pytest.raises(CalibrantError) as raised:
        remote.read(source, change)
    assert raised.value.code == "source_changed"


def test_a_damaged_shard_is_still_a_bad_one(remote):
    with pytest.raises(UnreadableShard):
        remote.read(remote.put("s.tar", FORMATS["s.tar"](X)[:200_000], upload=True))


@pytest.mark.parametrize("count", [2, len(X)])
@pytest.mark.parametrize(
    "spoil",
    [lambda npy: npy[:-1] + b"\1", lambda npy: b"?" + npy[1:], lambda npy: npy[:-9]],
    ids=["a value", "the header", "the size"],
)
def test_an_upload_that_has_rotted_is_corrupt(remote, count, spoil):
    source = remote.put("s.npy", npy_bytes(X[:count]), upload=True)
    remote.store.write(remote.key, spoil(npy_bytes(X[:count])))
    with pytest.raises(TransientError) as raised:
        remote.read(source)
    assert raised.value.code == "corrupt_object"


@pytest.mark.parametrize("upload", [False, True])
def test_planning_reads_only_the_start_of_a_large_shard(remote, upload):
    source = remote.put("s.npz", npz_bytes(x=X), upload=upload)
    assert (
        DataSurvey(remote.sources, READER, remote.scratch).survey([source], source.uri).example.samples == 1
    )
    remote.relay.requests[:] = [request for request in remote.relay.requests if request[0] == "GET"]
    assert remote.bytes_asked() < source.size / 5


def test_statistics_are_those_of_a_local_file_and_none_are_kept_of_rotten_bytes(remote, tmp_path):
    def collected(data):
        job = InProcessJob(tmp_path, model=conv_model(), data=data, method="max")
        job.store = remote.store
        return job.store.read(job.run(until="sample").calibration.statistics.key)

    source = remote.put("s.npy", npy_bytes(X), upload=True)
    remote.store.write(remote.key, npy_bytes(2 * X))
    with pytest.raises(TransientError, match="SHA-256"):
        collected(source.uri)
    assert list(remote.store.list("statistics/")) == []
    remote.store.write(remote.key, npy_bytes(X))
    np.save(tmp_path / "s.npy", X)
    assert collected(source.uri) == collected(tmp_path / "s.npy")


def test_a_job_reads_shards_larger_than_the_scratch_disk(fleet, tmp_path):
    disk = small_disk(tmp_path, "16m")
    large = normal(ranged_file.AHEAD_BYTES // X[0].nbytes + 500, *X.shape[1:])
    fleet.store.write("in/model.onnx", conv_model().SerializeToString())
    fleet.store.write("in/calib/0.npz", npz_bytes(x=large))
    fleet.store.write("in/held-out/0.npy", npy_bytes(large[:5000]))
    fleet.start_workers(max_interruptions=2, **disk.options)
    inputs = {"model": "model.onnx", "data": "calib/", "eval_data": "held-out/"}
    job = fleet.run(JobSpec(**{key: f"store://in/{path}" for key, path in inputs.items()}, method="max"))
    assert (job.state, job.error, fleet.retries(job.id)) == ("succeeded", None, [])
