"""The S3 store against a real MinIO, through a relay that spoils its answers."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from calibrant.errors import CalibrantError, TransientError
from calibrant.store import open_store, s3
from tests.support.relay import Relay

CONTENT = random.Random(0).randbytes(100_000)


@pytest.fixture(scope="module")
def shared_relay(minio_server):
    with Relay(minio_server.port) as started:
        yield started


@pytest.fixture
def relay(shared_relay, bucket, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", shared_relay.url)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    monkeypatch.setattr(s3, "PART_BYTES", 30_000)
    monkeypatch.setattr(s3, "CHUNK_BYTES", 4096)
    shared_relay.faults.clear()
    return shared_relay


@pytest.fixture
def store(relay, bucket):
    opened = open_store(f"s3://{bucket}")
    opened.write("key", CONTENT)
    relay.requests.clear()
    return opened


def lent(store, scratch):
    with store.local_copy("key", scratch) as path:
        return path.read_bytes()


def ranges(relay):
    return [headers["Range"] for _, _, headers in relay.requests]


def test_a_large_object_is_read_in_ranges_of_one_version(store, relay, tmp_path):
    assert lent(store, tmp_path) == CONTENT
    assert sorted(ranges(relay)) == [f"bytes={start}-{start + 29_999}" for start in range(0, 100_000, 30_000)]
    assert all(headers["If-Match"] for _, _, headers in relay.requests[1:])
    assert list(tmp_path.iterdir()) == []


def test_a_dropped_body_is_resumed_where_it_stopped(store, relay, tmp_path):
    relay.faults += ["drop", "drop"]
    assert store.read("key") == CONTENT
    starts = [int(text.removeprefix("bytes=").rstrip("-")) for text in ranges(relay)]
    assert 0 == starts[0] < starts[1] < starts[2]
    relay.faults += ["drop", 503, "drop", "drop"]
    assert lent(store, tmp_path) == CONTENT


@pytest.mark.parametrize("first", ["drop", None])
def test_two_versions_are_never_spliced(store, relay, minio_server, bucket, tmp_path, first):
    other = minio_server.client()
    relay.faults += [first, lambda: other.put_object(Bucket=bucket, Key="key", Body=CONTENT[::-1])]
    with pytest.raises(CalibrantError) as caught:
        store.read("key") if first else lent(store, tmp_path)
    assert caught.value.code == "source_changed"
    other.close()


def test_damaged_bytes_are_read_again(store, relay):
    relay.faults += ["flip"]
    assert store.read("key") == CONTENT


def test_a_create_whose_answer_was_lost_still_counts_as_won(store, relay):
    relay.faults += ["lose"]
    assert store.create("manifest", b"mine")
    assert [method for method, _, _ in relay.requests] == ["PUT", "PUT", "GET"]
    assert not store.create("manifest", b"another's")


@pytest.mark.parametrize("action", ["read", "stat", "write", "list"])
def test_an_outage_is_transient_and_a_denial_is_not(store, relay, tmp_path, action):
    (tmp_path / "file").write_bytes(b"x")
    act = {
        "read": lambda: store.read("key"),
        "stat": lambda: store.stat("key"),
        "write": lambda: store.write("key", tmp_path / "file"),
        "list": lambda: list(store.list("")),
    }[action]
    relay.faults[:] = [503] * 20
    with pytest.raises(TransientError, match="503"):
        act()
    relay.faults[:] = [403] * 20
    with pytest.raises(CalibrantError, match="credentials") as caught:
        act()
    assert not isinstance(caught.value, TransientError)


def test_a_missing_bucket_is_named(bucket):
    with pytest.raises(CalibrantError, match="bucket of s3://absent/") as caught:
        open_store("s3://absent").check()
    assert caught.value.code == "bucket_not_found"


def test_a_listing_goes_past_one_page(bucket):
    store, keys = open_store(f"s3://{bucket}"), [f"{number:02d}" for number in range(12)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: store.write(key, b""), keys))
    pages = []

    def shorten(params, **_):
        pages.append(params.setdefault("MaxKeys", 5))

    events = s3.s3_client().meta.events
    events.register("provide-client-params.s3.ListObjectsV2", shorten)
    try:
        assert [info.key for info in store.list("")] == keys
    finally:
        events.unregister("provide-client-params.s3.ListObjectsV2", shorten)
    assert len(pages) == 3
