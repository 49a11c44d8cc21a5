import json
import os
import time
from contextlib import closing

import pytest

from calibrant.cli import main
from calibrant.embedded.local_job import local_job
from calibrant.embedded.stack import start_stack
from calibrant.jobs.ledger import Ledger
from calibrant.jobs.steps import CALIBRATE_QUEUE, Outcome, Step
from calibrant.sources.uploads import receipt_key
from calibrant.spec import JobSpec
from calibrant.store import open_store
from calibrant.store.folder import FolderStore
from calibrant.system.settings import Settings
from tests.support.api import engine, publish
from tests.support.releases import version

STATISTICS = f"statistics/{'a' * 40}/{'b' * 40}"


@pytest.fixture
def gc(api, monkeypatch, capsys):
    monkeypatch.setenv("CALIBRANT_REDIS_URL", api.settings.redis_url)
    monkeypatch.setenv("CALIBRANT_STORE_URL", api.settings.store_url)

    def run(*flags):
        assert main(["gc", "--json", *flags]) == 0
        removed = json.loads(capsys.readouterr().out)["removed"]
        return {kind: total["count"] for kind, total in removed.items() if total["count"]}

    return run


def age(api, days):
    for info in api.store.list(""):
        os.utime(api.store.root / info.key, (time.time() - days * 86_400,) * 2)


def keys(api):
    return {info.key for info in api.store.list("")}


def test_old_things_go_but_not_published_files_or_peoples_own(api, gc):
    api.submit()
    job = api.finish(engines=[engine()]).job
    for key in ("uploads/holiday.jpg", "work/thesis/draft", "jobs/offers/a.txt", "statistics/2026/q1"):
        api.store.write(key, b"a person's")
    kept = keys(api)
    for key in (
        f"uploads/{'0' * 64}",
        STATISTICS,
        f"work/{job}/1/1/state.json",
        f"jobs/j{'0' * 17}/half.plan",
    ):
        api.store.write(key, b"x")
    assert gc() == {}
    age(api, 1000)
    expected = {"job_records": 1, "uploads": 1, "statistics": 1, "working_files": 2}
    assert gc("--jobs-days", "0", "--dry-run") == gc("--jobs-days", "0") == expected
    assert keys(api) == kept
    assert list(api.client.jobs()) == []
    assert api.client.find_engine("net", "t4").job == job


def test_what_an_unfinished_job_needs_is_spared(api, gc, tmp_path):
    (tmp_path / "0.npz").write_text("shard")
    earlier = publish(api.store).job
    handle = api.client.submit(f"job://{earlier}", data=tmp_path)
    api.leases.finish(api.claim(), Outcome(then=Step(stage="collect", queue=CALIBRATE_QUEUE)))
    for key in (STATISTICS, f"work/{handle.id}/1/1/state.json"):
        api.store.write(key, b"x")
    age(api, 40)
    assert gc("--jobs-days", "0", "--published-days", "0") == {}
    handle.cancel()
    gc("--published-days", "0")
    assert keys(api) == set()


def test_the_jobs_of_a_stopped_embedded_server_count_too(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CALIBRANT_HOME", str(tmp_path))
    monkeypatch.setenv("CALIBRANT_REDIS_PASSWORD", "of-another-redis")
    upload = f"uploads/{'0' * 64}"
    with start_stack(Settings.load(), workers=0) as stack, closing(Ledger(stack.settings)) as ledger:
        store = open_store(stack.settings.store_url)
        store.write(upload, b"model")
        _, ended = (ledger.submit(JobSpec(model=f"store://{upload}/m.onnx"))[0] for _ in range(2))
        ledger.cancel(ended.id)
    assert main(["gc", "--json", "--jobs-days", "0", "--uploads-days", "0"]) == 0
    assert json.loads(capsys.readouterr().out)["removed"]["job_records"]["count"] == 1
    assert store.stat(upload)


def test_asked_to_remove_published_files_it_keeps_the_newest_engine_of_each_kind(api, gc):
    only_v100, superseded, newest = (
        publish(api.store, engines=[engine(gpu) for gpu in gpus]).job
        for gpus in (["t4", "v100"], ["t4"], ["t4"])
    )
    age(api, 10)
    assert gc("--published-days", "11") == {}
    assert gc("--published-days", "9") == {"published_files": 3}
    assert [entry.job for entry in api.client.versions("net")] == [newest, only_v100]
    assert not any(superseded in key for key in keys(api))


def test_a_bucket_is_tidied_too(api, gc, bucket, monkeypatch):
    monkeypatch.setenv("CALIBRANT_STORE_URL", url := f"s3://{bucket}/calibrant")
    store = open_store(url)
    _, newest = (publish(store, engines=[engine()]).job for _ in range(2))
    store.write(STATISTICS, b"x")
    assert gc("--statistics-days", "0", "--published-days", "0") == {"statistics": 1, "published_files": 3}
    assert [newest in info.key for info in store.list("") if info.size] == [True] * 4


def test_what_an_alias_names_or_could_roll_back_to_is_spared(api, gc):
    unwanted, before, named, newest = (version(api.store) for _ in range(4))
    for job in (before, named):
        api.client.promote("net", job)
    assert gc("--published-days", "0") == {"published_files": 3}
    assert [each.job for each in api.client.versions("net")] == [newest, named, before]
    assert not any(unwanted in key for key in keys(api))
    assert api.client.rollback("net").job == before


@pytest.mark.parametrize("moment", ["models/", "jobs/"])
def test_a_promotion_during_gc_is_either_spared_or_refused(api, gc, monkeypatch, moment):
    old, _ = version(api.store), version(api.store)
    delete, answers = FolderStore.delete, []

    def promote_first(store, key):
        if key.startswith(moment) and not answers:
            answers.append(api.http.put("/v1/models/net/aliases/production", json={"job": old}).status_code)
        delete(store, key)

    monkeypatch.setattr(FolderStore, "delete", promote_first)
    gc("--published-days", "0")
    engine = api.http.get("/v1/models/net/engine?gpu=t4&alias=production")
    assert [*answers, engine.status_code] == ([200, 200] if moment == "models/" else [404, 404])


def test_a_portable_engine_outlives_a_newer_one_that_runs_on_fewer_gpus(api, gc):
    portable = publish(
        api.store, engines=[engine("a100", details={"hardware_compatibility": "ampere_plus"})]
    ).job
    publish(api.store, engines=[engine("a100")])
    assert gc("--published-days", "0") == {}
    assert api.client.find_engine("net", "l4").job == portable


@pytest.mark.parametrize("use", ["uploaded again", "submitted"])
def test_an_old_upload_that_comes_into_use_during_gc_is_spared(api, gc, monkeypatch, use):
    upload = api.http.post("/v1/uploads?name=m.onnx", content=b"model").json()["uri"]
    age(api, 1000)
    ended_before = Ledger.ended_before

    def use_it_first(ledger, moment):  # Once the store has been listed.
        api.submit(model=upload) if use == "submitted" else api.http.post("/v1/uploads", content=b"model")
        return ended_before(ledger, moment)

    monkeypatch.setattr(Ledger, "ended_before", use_it_first)
    assert gc() == {}


def test_the_note_of_who_sent_an_upload_lasts_as_the_upload_does(api, gc):
    used, unused = (api.http.post("/v1/uploads", content=content).json() for content in (b"a", b"b"))
    for upload in (used, unused):
        api.store.write(receipt_key(upload["sha256"], "search-ci"), b"")
    api.submit(model=used["uri"])
    age(api, 1000)
    assert gc() == {"uploads": 1}
    assert {info.key for info in api.store.list("uploads/")} == {
        f"uploads/{used['sha256']}",
        receipt_key(used["sha256"], "search-ci"),
    }


def test_a_run_with_a_redis_of_its_own_keeps_its_files_and_the_job_that_it_builds_on(api, gc, tmp_path):
    old = publish(api.store).job
    settings = Settings(home=tmp_path, store_url=api.settings.store_url, redis_url=None)
    with local_job(JobSpec(model=f"job://{old}"), settings, workers=0) as running:
        api.store.write(f"work/{running.id}/1/1/state.json", b"x")
        age(api, 1000)
        assert gc("--published-days", "0") == {}
    assert gc("--published-days", "0") == {"published_files": 2}
    assert not any(api.store.list("work/"))
