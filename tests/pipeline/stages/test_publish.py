import hashlib
import os
from dataclasses import replace

import pytest

from calibrant.errors import CalibrantError
from calibrant.store import open_store
from calibrant.system.settings import Settings
from calibrant_workers.pipeline.file_cache import FileCache
from calibrant_workers.pipeline.stages import publish
from calibrant_workers.pipeline.task import Task
from tests.support.fleet import scripted
from tests.support.stages import gather


@pytest.fixture
def store(tmp_path):
    return open_store(tmp_path / "store")


@pytest.fixture
def ready_to_publish(tmp_path, store):
    def prepare(attempt, content):
        task = Task(
            job="j1",
            id="0002-gather",
            attempt=attempt,
            spec=scripted(),
            settings=Settings(),
            store=store,
            scratch=tmp_path,
            cache=FileCache(tmp_path / "cache"),
            progress=lambda share: None,
            log=print,
            on_step=print,
        )
        return task, gather.publication(task, {f"part-{n}.txt": task.save(str(n), content) for n in (0, 1)})

    return prepare


def test_there_is_no_manifest_until_every_file_is_in_place(store, ready_to_publish):
    task, order = ready_to_publish(1, b"first")
    store.delete(task.key("1"))
    with pytest.raises(CalibrantError):
        publish.run(task, order)
    assert store.stat("jobs/j1/manifest.json") is None


def test_what_is_published_stands_even_against_other_winners(store, ready_to_publish):
    first = publish.run(*ready_to_publish(1, b"first"))
    manifest = store.read("jobs/j1/manifest.json")
    assert publish.run(*ready_to_publish(2, b"second")) == first
    assert (store.read("jobs/j1/manifest.json"), store.read("jobs/j1/part-1.txt")) == (manifest, b"first")


def test_a_file_that_does_not_match_its_hash_is_never_published(store, ready_to_publish):
    task, order = ready_to_publish(1, b"first")
    store.write(task.key("1"), b"other")
    with pytest.raises(CalibrantError, match="SHA-256"):
        publish.run(task, order)
    assert list(store.list("jobs/")) == []
    publish.run(*ready_to_publish(2, b"second"))
    assert store.read("jobs/j1/part-1.txt") == b"second"


def test_two_attempts_with_different_winners_publish_the_same_files(store, ready_to_publish):
    task, order = ready_to_publish(1, b"first")
    rivals = [ready_to_publish(2, b"second")]

    def overtake(share):
        while share > 0.5 and rivals:  # Between one copy and the next.
            publish.run(*rivals.pop())

    publish.run(replace(task, progress=overtake), order)
    assert (rivals, {store.read(f"jobs/j1/part-{n}.txt") for n in (0, 1)}) == ([], {b"first"})
    assert hashlib.sha256(b"first").hexdigest() in store.read("jobs/j1/manifest.json").decode()


def test_a_folder_store_syncs_files_and_their_folders_before_the_manifest(
    store, ready_to_publish, monkeypatch
):
    synced = set()

    def note(descriptor):
        if not store.stat("jobs/j1/manifest.json"):
            synced.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", note)
    publish.run(*ready_to_publish(1, b"first"))
    paths = [store.root, store.root / "jobs", *(store.root / "jobs").rglob("*")]
    assert (len(paths), [path for path in paths if path.stat().st_ino not in synced]) == (6, [])
