"""Rebuilding aliases: a real server, with the real stages and the stand-in TensorRT in this process."""

import json

import pytest

from calibrant import ApiError, Client
from calibrant.cli import main
from calibrant.errors import CalibrantError
from calibrant.jobs.steps import CONTROL_QUEUE, Outcome, Step
from calibrant.manifest import QualityReport
from tests.support.api import engine
from tests.support.classic.machines import equip
from tests.support.generative import encoder_decoder
from tests.support.messages import lacks
from tests.support.models import conv_model, normal
from tests.support.pipeline import InProcessJob, calibrate, run_job
from tests.support.releases import version


@pytest.fixture
def site(start_api, tmp_path, monkeypatch):
    """A server whose `net@production` has a T4 engine, and whose `work` does the next job."""
    api = start_api()
    monkeypatch.setenv("CALIBRANT_URL", api.url)
    api.trt = equip(monkeypatch)
    options = {"name": "net", "runtime": "tensorrt", "targets": ["t4"], "exports": ["triton"]}
    data = {"x": normal(24, 16, 8, 8)}
    api.first = calibrate(tmp_path, conv_model(), data, precision="int8", labels={"a": "b"}, **options)[0]
    api.client.promote("net", api.first.job)

    def work():
        lease = api.claim()
        job = InProcessJob(tmp_path, **json.loads(api.ledger.spec(lease.job)))
        job.id = lease.job
        while not (outcome := job.run_step(job.step, job.results)).ending:
            job.results, job.step = [job._run_parallel(step) for step in outcome.parallel], outcome.then
        api.leases.finish(lease, Outcome(then=Step(stage="publish", queue=CONTROL_QUEUE)))
        api.leases.finish(api.claim(), outcome)
        return api.client.job(job.id).manifest()

    api.work = work
    return api


def refusing(network, logger):
    raise CalibrantError("build_failed", "it cannot")


def served(api, gpu, **wanted):
    return api.client.find_engine("net@production", gpu, **wanted)


def test_a_target_is_added_and_the_others_and_the_quality_are_kept(site):
    before, builds = served(site, "t4"), len(site.trt.builds)
    (started,) = site.client.rebuild("net", add_targets=["l4"], promote=True)
    assert [each.job for each in site.client.rebuild(all=True, add_targets="l4", promote=True)] == [
        started.job
    ]
    assert served(site, "t4") == before
    manifest = site.work()

    assert (served(site, "l4").job, served(site, "t4").sha256) == (started.job, before.sha256)
    assert len(site.trt.builds) - builds == 2  # For the L4, and the FP16 engine that it is compared with.
    assert (manifest.quality, manifest.provenance["spec"]["labels"]) == (site.first.quality, {"a": "b"})
    assert manifest.engines[0].details["kept_from"] == site.first.job
    files = {file.path for file in manifest.files}
    assert {file.path for file in site.first.files} | {"triton/10.4.0/net/1/sm89.plan"} <= files
    (again,) = site.client.rebuild("net@production", add_targets=["l4"], promote=True)
    assert (again.changes, again.job) == (False, None)


def test_a_new_version_joins_the_old_one_until_that_is_dropped(site, monkeypatch):
    equip(monkeypatch, "11.4")
    site.client.rebuild("net", version="11.4", promote=True)
    assert [each.path for each in site.work().engines] == [
        f"engines/sm75{end}/model.plan" for end in ("", "-11.4")
    ]
    assert served(site, "t4", version="10.4").job == served(site, "t4", version="11").job
    site.client.rebuild("net", drop_versions=["10"], promote=True)
    assert [each.runtime_version[:4] for each in site.work().engines] == ["11.4"]
    release = next(site.client.releases("net"))
    assert (release.number, [each.code for each in release.warnings]) == (3, ["targets_dropped"])


def test_the_alias_stays_unless_every_target_is_built_and_a_repeat_tries_again(site, monkeypatch):
    asked = {"add_targets": ["l4", "a100"], "promote": True}
    (first,) = site.client.rebuild("net", **asked)
    site.trt.OnnxParser = refusing
    assert site.work().state == "partial"
    assert site.client.job(first.job).status().promotion.error.code == "not_promotable"
    assert served(site, "t4").job == site.first.job
    equip(monkeypatch)
    (second,) = site.client.rebuild("net", **asked)
    assert site.work().job == second.job == served(site, "a100").job != first.job


def test_a_rebuild_does_not_undo_a_change_that_came_between(site):
    (started,) = site.client.rebuild("net", add_targets=["l4"], promote=True)
    site.client.unalias("net", "production")
    site.work()
    assert site.client.job(started.job).status().promotion.error.code == "alias_moved"
    assert site.client.aliases("net") == {}


def test_fp16_is_built_from_the_int8_job_that_an_alias_names(site):
    spec = {"model": "job://net@production", "precision": "fp16", "targets": ["t4"], "runtime": "tensorrt"}
    job = site.client.submit(spec, idempotency_key="once")
    assert job.status().spec["model"] == f"job://{site.first.job}"
    manifest = site.work()
    assert (manifest.engines[0].precision, manifest.quality.sqnr_db > 50) == ("fp16", True)
    site.client.promote("net", job.id)
    assert site.client.submit(spec, idempotency_key="once").id == job.id


@pytest.mark.parametrize(
    ("changes", "build", "drop"),
    [
        ({"add_targets": "t4, rtx4090, l40s"}, ["rtx4090 tensorrt None", "l40s tensorrt None"], []),
        ({"add_targets": "t4", "precision": "fp16"}, ["t4 tensorrt None"], []),
        ({"add_targets": "t4", "version": "1.7"}, ["t4 tensorrt-rtx 1.7"], []),
        (
            {"version": "11", "drop_versions": "10.4"},
            [f"{gpu} tensorrt 11" for gpu in ("t4", "a10", "a40")],
            ["t4", "a10"],
        ),
        ({"version": "10.4"}, ["a40 tensorrt 10.4"], []),
        ({"drop_targets": "a10"}, [], []),
        ({"drop_targets": "a10, a40, v100"}, [], ["v100", "a10"]),
        ({"drop_targets": "sm86"}, [], ["a10"]),
    ],
)
def test_the_plan(api, changes, build, drop):
    engines = [engine("v100"), engine("t4"), engine("a10", details={"also_for": ["a40"]})]
    graphs = {each: QualityReport(precision=each, measured=False) for each in ("int8", "fp16")}
    api.client.promote("net", version(api.store, engines=engines, quality_by_precision=graphs))
    (plan,) = api.client.rebuild("net", dry_run=True, **changes)
    assert [f"{each.gpu} {each.runtime} {each.version}" for each in plan.build] == build
    assert [each.gpu for each in plan.drop] == drop
    assert api.ledger.list_jobs().jobs == []


@pytest.mark.parametrize("flags", [["--precision", "fp8"], ["--precision", "fp32", "--dry-run"]])
def test_a_precision_that_the_job_has_no_graph_for_is_refused_in_the_plan(site, capsys, flags):
    assert main(["rebuild", "net", "--add-target", "l4", *flags])
    assert not lacks(capsys.readouterr().err, f"no {flags[1]} graph", "int8 or fp16", "[invalid_source]")
    assert site.ledger.list_jobs().jobs == []


def test_a_graph_that_missed_its_gate_is_none_and_auto_needs_one_that_the_gpu_runs(api):
    passed = {"fp8": True, "int8": False}
    graphs = {each: QualityReport(precision=each, measured=True, passed=ok) for each, ok in passed.items()}
    api.client.promote("net", version(api.store, "h100", quality_by_precision=graphs))
    asked = [("l4", "int8"), ("t4", "auto"), ("l4", "auto")]
    plans = [api.client.rebuild(all=True, add_targets=gpu, precision=p, dry_run=True)[0] for gpu, p in asked]
    assert [each.error and each.error.code for each in plans] == ["invalid_source", "invalid_source", None]


def test_a_version_that_no_engine_can_have_is_refused(api):
    api.client.promote("net", version(api.store, "v100"))
    with pytest.raises(ApiError, match=r"last version that does is 10\.4"):
        api.client.rebuild("net", version="11")


def test_all_shows_its_plan_and_goes_on_past_a_model_that_cannot_be_rebuilt(api, capsys):
    for name, gpus in {"both": ["t4", "l4"], "broken": ["t4"], "only": ["t4"], "other": ["l4"]}.items():
        api.client.promote(name, version(api.store, *gpus, name=name))
    api.store.write("models/broken/releases/00000001.json", b"{")
    assert main(["rebuild", "--all", "--drop-target", "t4", "--promote"]) == 1
    output = capsys.readouterr()
    (job,) = api.ledger.list_jobs().jobs
    assert output.out.split() == ["both@production", job.id]
    assert not lacks(output.err, "DROPS", "other@production", "no engine left", "00000001.json")


def test_a_token_rebuilds_only_its_own_models_and_promotes_only_if_it_may(team_api):
    with Client(team_api.url, "ada-secret") as ada, Client(team_api.url, "dev-secret") as dev:
        for name in "ads", "search-a":
            ada.promote(name, version(team_api.store, name=name))
        assert [(each.name, each.error) for each in dev.rebuild(all=True, add_targets="l4")] == [
            ("search-a", None)
        ]
        for call in (
            lambda: dev.rebuild("ads", add_targets="l4"),
            lambda: dev.rebuild("search-a", add_targets="l4", promote=True),
            lambda: dev.submit(model="job://ads@production", name="search-b"),
        ):
            with pytest.raises(ApiError) as raised:
                call()
            assert raised.value.code == "forbidden"
        assert dev.submit(model="job://search-a@production").status().name == "search-a"


def test_the_parts_of_a_model_are_rebuilt_and_dropped_together(site, tmp_path):
    options = {"name": "tiny", "runtime": "tensorrt", "precision": "fp16", "targets": ["t4", "a10"]}
    site.client.promote("tiny", run_job(tmp_path, model=encoder_decoder(tmp_path / "tiny"), **options)[0].job)
    before = site.client.find_engine("tiny@production", "t4", part="*").parts
    with pytest.raises(ApiError, match="no int8 graph of encoder_model"):
        site.client.rebuild("tiny", add_targets=["l4"], precision="int8")
    site.client.rebuild("tiny", add_targets=["l4"], drop_targets=["a10"], promote=True)
    manifest = site.work()
    kept, added = (site.client.find_engine("tiny@production", gpu, part="*").parts for gpu in ("t4", "l4"))
    assert [each.sha256 for each in kept] == [each.sha256 for each in before]
    assert [(each.part, each.job) for each in added] == [(each.part, manifest.job) for each in before]
    assert len(manifest.engines) == 2 * len(before) == 6
