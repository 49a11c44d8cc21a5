"""What deployers rely on: proof, files by alias, cheap polling, and one model's damage staying its own."""

import json
import time
from pathlib import Path

import pytest

from calibrant import CalibrantError, Client
from calibrant.catalog import Verification
from calibrant.cli import main
from calibrant.jobs.retention import GarbageCollector, Policy
from tests.support.api import engine, problem
from tests.support.messages import lacks
from tests.support.releases import version

FILES = {"model.int8.onnx": b"graph", "triton/10.4/net/config.pbtxt": b"config", "triton-notes": b""}


def result(client, job, gpu="t4", *, passed=True, **fields):
    sha256 = client.find_engine("net", gpu, job=job).sha256
    usual = {
        "job": job,
        "sha256": sha256,
        "gpu": f"NVIDIA {gpu}",
        "runtime": "tensorrt",
        "runtime_version": "10.4",
    }
    return Verification(**usual | fields, passed=passed, misses=[] if passed else ["it is at 3 dB"])


def refusal(call, *arguments, **options):
    with pytest.raises(CalibrantError) as raised:
        call(*arguments, **options)
    return raised.value


def test_a_promotion_can_wait_until_every_engine_has_passed(api, capsys):
    client, job = api.client, version(api.store, engines=[engine(executed=True), engine("l4"), engine("a10")])
    client.record_verification("net", result(client, job, "a10"))
    assert main(["promote", "net", job, "--require-verified", "--force", "--timeout", "0"]) == 1
    assert not lacks(capsys.readouterr().err, "not verified on l4 yet", "[not_verified]")
    client.record_verification("net", result(client, job, "l4"))
    assert main(["promote", "net", job, "--require-verified"]) == 0
    main(["download", "net", "--list"])
    assert not lacks(capsys.readouterr().out, "when built", "NVIDIA l4", "NVIDIA a10")


def test_an_engine_that_failed_is_not_promoted_until_it_passes_on_that_card(api):
    client, job = api.client, version(api.store)
    for _ in range(3):
        client.record_verification("net", result(client, job, passed=False, driver="535"))
    assert len(client.versions("net")[0].verifications) == 1
    for options in {}, {"require_verified": True, "force": True}:
        error = refusal(client.promote, "net", job, **options)
        assert (error.code, lacks(error.message, "NVIDIA t4", "3 dB")) == ("verification_failed", [])
    client.record_verification("net", result(client, job, driver="580"))
    assert client.promote("net", job, require_verified=True).number == 1


def test_only_a_token_that_may_submit_records_and_only_for_a_published_engine(team_api):
    job = version(team_api.store)
    with Client(team_api.url, "ada-secret") as ada:
        own = result(ada, job, submitted_by="grace")
        assert ada.record_verification("net", own).submitted_by == "ada"
        assert refusal(ada.record_verification, "net", own.replace(sha256="0" * 64)).code == "no_engine"
    for token in "fleet-secret", "search-secret":
        with Client(team_api.url, token) as other:
            assert refusal(other.record_verification, "net", own).code == "forbidden"


def test_gc_removes_results_with_their_engines(api, monkeypatch):
    jobs = [version(api.store) for _ in range(2)]
    for job in jobs:
        api.client.record_verification("net", result(api.client, job))
    api.store.write(f"unverified/tensorrt/10.4/sm75/{jobs[1]}", b"")
    later = time.time() + 91 * 86_400
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: later)
        collector = GarbageCollector(None, api.store)
    collector.collect(Policy(jobs=1, uploads=1, statistics=1, published=1))
    assert [len(each.verifications) for each in api.client.versions("net")] == [1]
    assert [len([*api.store.list(prefix)]) for prefix in ("models/net/verified/", "unverified/")] == [1, 0]


def test_any_file_is_fetched_by_alias(api, tmp_path, monkeypatch, capsys):
    api.client.promote("net", job := version(api.store, files=FILES))
    version(api.store)
    response = api.http.get("/v1/models/net/artifacts/model.int8.onnx?alias=production")
    assert (response.content, response.headers["x-calibrant-job"]) == (b"graph", job)
    assert problem(api.http.get("/v1/models/net/artifacts/model.int8.onnx")) == (404, "not_found")
    assert api.client.find_job("net@production").read("model.int8.onnx") == b"graph"

    def saved(*options):
        (folder := tmp_path / str(len([*tmp_path.iterdir()]))).mkdir()
        monkeypatch.chdir(folder)
        assert main(["download", "net@production", *options]) == 0
        return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}

    assert saved("--file", "model.int8.onnx") == {"model.int8.onnx"}
    assert saved("--file", "triton/", "--out", "x") == {"x/triton/10.4/net/config.pbtxt", "x/manifest.json"}
    assert saved("--file", "manifest.json") == {"manifest.json"}
    assert saved("--all-files") > {f"net/{path}" for path in [*FILES, "engines/sm75/model.plan"]}
    assert main(["download", "net@production", "--file", "triton"]) == 0
    assert Path("net/model.int8.onnx").exists()
    assert main(["download", "net@production", "--file", "tritn"]) == 1
    assert "model.int8.onnx, triton," in capsys.readouterr().err


def test_no_alias_moves_to_a_job_whose_engine_is_gone(api):
    old, new = version(api.store), version(api.store)
    for job in old, new:
        api.client.promote("net", job)
    api.store.delete(f"jobs/{old}/engines/sm75/model.plan")
    for call, arguments in (api.client.promote, [old]), (api.client.rollback, []):
        error = refusal(call, "net", *arguments, force=True)
        assert (error.code, lacks(error.message, "engines/sm75/model.plan")) == ("not_promotable", [])


def test_a_damaged_release_leaves_the_other_models_and_releases_listed(api):
    for name in "a", "b":
        for _ in range(2):
            api.client.promote(name, version(api.store, name=name))
    api.store.write("models/a/releases/00000002.json", b"{")
    api.store.write("models/b/releases/00000001.json", b"{")
    listed = [(each.name, each.error and each.error.code, [*each.aliases]) for each in api.client.models()]
    assert listed == [("a", "corrupt_object", []), ("b", None, ["production"])]
    assert [each.number for each in api.client.releases("b")] == [2]
    assert refusal(api.client.find_engine, "a@production", "t4").code == "corrupt_object"


def test_polling_an_alias_lists_nothing_and_still_sees_each_change_at_once(api, monkeypatch):
    old, new = version(api.store), version(api.store)
    api.client.promote("net", old)

    def served():
        return api.client.find_engine("net@production", "t4").job

    assert served() == old
    with monkeypatch.context() as patch:
        patch.setattr(api.store, "list", None)
        assert served() == api.client.find_job("net@production").id == old
    api.client.promote("net", new)
    assert served() == new
    api.store.delete("models/net/releases/00000002.json")
    assert served() == old
    api.store.write(
        "models/net/releases/00000001.json", json.dumps({"aliases": {"production": [new]}}).encode()
    )
    assert served() == new
