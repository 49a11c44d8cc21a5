"""What both kinds of store promise."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from calibrant.errors import CalibrantError, SpecError
from calibrant.store import open_store
from calibrant.store.folder import FolderStore


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    if request.param == "folder":
        return open_store(str(tmp_path / "store"))
    return open_store(f"s3://{request.getfixturevalue('bucket')}/some/prefix/")


def code_of(action):
    with pytest.raises(CalibrantError) as caught:
        action()
    return caught.value.code


def lent(store, key, scratch, version=None):
    with store.local_copy(key, scratch, version) as path:
        return path.read_bytes()


@pytest.mark.parametrize("content", [b"", b"content"])
def test_every_way_of_reading_gives_what_was_written(store, tmp_path, content):
    key = "a b/é+%20#?.bin"
    (tmp_path / "file").write_bytes(content)
    store.write(key, tmp_path / "file")
    store.copy(key, "copy")
    store.delete(key)
    store.write(key, content)
    assert store.read("copy") == store.read(key) == b"".join(store.stream(key)) == content
    assert lent(store, key, tmp_path, store.stat(key).version) == content
    assert [(info.key, info.size, info.version) for info in store.list("a")] == [
        (key, len(content), store.stat(key).version)
    ]


def test_a_missing_key(store, tmp_path):
    store.write("folder/file", b"")
    for key in ("absent", "folder", "folder/file/below"):
        assert store.stat(key) is None
        assert code_of(lambda key=key: store.read(key)) == "not_found"
        assert code_of(lambda key=key: lent(store, key, tmp_path)) == "not_found"
        assert code_of(lambda key=key: store.copy(key, "copy")) == "not_found"
    store.delete("absent")


def test_listing_is_by_text_prefix_in_key_order(store):
    keys = ["a-b", "a.b", "a/b", "a/c/d", "a0", "ab/c", "b"]
    for key in reversed(keys):
        store.write(key, b"")
    assert [info.key for info in store.list("")] == keys
    assert [info.key for info in store.list("a/")] == ["a/b", "a/c/d"]
    assert [info.key for info in store.list("a")] == keys[:-1]
    assert list(store.list("c/")) == []


def test_one_of_many_creators_wins(store):
    with ThreadPoolExecutor(6) as pool:
        won = list(pool.map(lambda number: store.create("key", b"%d" % number), range(6)))
    assert won.count(True) == 1
    assert store.read("key") == b"%d" % won.index(True)
    assert store.create("key", store.read("key"))


def test_a_replaced_or_removed_object_is_not_lent(store, tmp_path):
    store.write("key", b"one")
    version = store.stat("key").version
    store.write("key", b"two")
    assert code_of(lambda: lent(store, "key", tmp_path, version)) == "source_changed"
    store.delete("key")
    assert code_of(lambda: lent(store, "key", tmp_path, version)) == "source_changed"


def test_a_copy_keeps_its_version_when_its_source_goes(store):
    store.write("work/a", b"model")
    store.copy("work/a", "jobs/a")
    version = store.stat("jobs/a").version
    store.delete("work/a")
    assert store.stat("jobs/a").version == version


def test_a_folder_lends_the_file_itself_and_notices_a_rewrite_meanwhile(tmp_path):
    store = FolderStore(tmp_path)
    store.write("sets/shard", b"one")

    def rewrite_while_lent():
        with store.local_copy("sets/shard", tmp_path / "scratch", store.stat("sets/shard").version) as path:
            assert path == tmp_path / "sets/shard"
            before = path.stat()
            while path.stat().st_ctime_ns == before.st_ctime_ns:
                path.write_bytes(b"two")
                os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    assert code_of(rewrite_while_lent) == "source_changed"


@pytest.mark.parametrize(
    "key", ["../out", "/etc/hostname", "a/../../out", "a//b", "a\\b", "C:x", "a\0", "", "x" * 300]
)
def test_a_key_cannot_leave_the_folder(tmp_path, key):
    assert code_of(lambda: FolderStore(tmp_path / "store").write(key, b"")) == "invalid_path"
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_deleting_leaves_no_empty_folders(tmp_path):
    store = FolderStore(tmp_path)
    store.write("work/job/task/file", b"")
    store.delete("work/job/task/file")
    assert not (tmp_path / "work").exists()
    assert tmp_path.exists()


def test_an_address_of_another_kind_is_explained():
    with pytest.raises(SpecError, match="AWS_ENDPOINT_URL"):
        open_store("http://minio/bucket")
