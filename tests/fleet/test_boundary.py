"""What the jobs of a token with `names` can read, with a real server and worker, on a folder and on S3."""

import json
import re
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import onnx
import pytest
from PIL import Image

from calibrant import CalibrantError, Client
from calibrant.sources.boundary import Boundary
from calibrant.spec import JobSpec
from tests.support.fleet import ROOT, Fleet
from tests.support.models import conv_model, default_weight_model, write_conv_shards, write_model
from tests.support.releases import TOKENS
from tests.support.servers import RedisServer

QUICK = {"method": "max", "name": "search-en"}
SEARCH = Boundary(token="search-ci", names=["search-*"])


@pytest.fixture(scope="module", params=["folder", "s3"])
def teams(request, tmp_path_factory):
    """A client for each token, a finished job of each team, and some files that belong to no model."""
    folder, url = tmp_path_factory.mktemp("teams"), None
    (folder / "tokens.json").write_text(json.dumps(TOKENS))
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.chdir(folder)  # So that the folder store lies below the worker's own folder.
        if request.param == "s3":
            minio = request.getfixturevalue("minio_server")
            for name, value in minio.environment.items():
                patch.setenv(name, value)
            url = f"s3://{minio.new_bucket()}/calibrant"
        redis = stack.enter_context(RedisServer(folder / "redis"))
        real = {"stage_package": "calibrant_workers.pipeline.stages", "lease_seconds": 30, "threads": 1}
        fleet = stack.enter_context(Fleet(folder, redis.url, url, **real))
        server = fleet.start_server(tokens_file=folder / "tokens.json")
        fleet.start_workers(allow_local_paths=True)
        clients = {
            who: stack.enter_context(Client(server.url, f"{who}-secret"))
            for who in ("ada", "ads", "search", "dev")
        }
        files = {
            who: {
                "model": write_model(conv_model(seed), folder / who / "net.onnx"),
                "data": write_conv_shards(folder / who / "calib", 2, seed=100 * seed),
            }
            for seed, who in enumerate(("ads", "search"), 1)
        }
        fleet.store.write("zoo/net.onnx", conv_model(9).SerializeToString())
        fleet.store.write("sets/0.npz", write_conv_shards(folder / "sets", 1, seed=900) / "000.npz")
        yield SimpleNamespace(
            **clients,
            fleet=fleet,
            url=server.url,
            files=files,
            roots=["store://", *([f"{url}/"] if url else [])],
            theirs=clients["ads"].run(**files["ads"], method="max", name="ads", targets=["rtx3080"]),
            ours=clients["search"].run(**files["search"], **QUICK),
        )


def outcome(client, **spec):
    """The code with which a job is refused or fails, or else its state."""
    try:
        job = client.submit(**QUICK | spec).wait()
    except CalibrantError as error:
        return error.code
    return job.error.code if job.error else job.state


def upload(teams, who, name, content):
    headers = {"Authorization": f"Bearer {who}-secret"}
    with httpx.Client(base_url=teams.url, headers=headers, trust_env=False) as http:
        return http.post("/v1/uploads", params={"name": name}, content=content).json()["uri"]


def test_nothing_that_calibrant_stored_for_another_team_can_be_named(teams):
    store = teams.fleet.store
    teams.ads.promote("ads", teams.theirs.job)
    store.write("work/j1/0001-plan/1-a/model.onnx", b"x")
    stranger = {"name": "stranger", "token": "stranger-secret", "scopes": ["submit"], "names": ["other"]}
    (teams.fleet.folder / "tokens.json").write_text(json.dumps([*TOKENS, stranger]))
    keys = [info.key for info in store.list("") if not info.key.startswith(("zoo/", "sets/"))]
    assert {key.split("/")[0] for key in keys} >= {"jobs", "models", "uploads", "statistics", "work"}
    with Client(teams.url, "stranger-secret") as client:
        for uri in (root + key for root in teams.roots for key in keys):
            assert outcome(client, model=uri, name="other") == "forbidden", uri
    for root in teams.roots:
        for place in ("models/", "models/ads", "models/*/", "jobs/", "jobs/*/*.onnx", "uploads/", "JOBS/"):
            assert outcome(teams.search, model="store://zoo/net.onnx", data=root + place) == "forbidden"


def test_other_spellings_of_the_stores_place_in_its_bucket_are_refused(teams):
    bucket, weights = teams.roots[-1].removesuffix("/calibrant/"), f"{teams.theirs.job}/model.int8.onnx"
    for key in ("/calibrant/jobs/", "calibrant//jobs//", "calibrant\\jobs\\", "Calibrant/Jobs/"):
        refusal = "forbidden" if bucket.startswith("s3") else "invalid_source"
        uri = f"{bucket}/{key}{weights}" if bucket.startswith("s3") else f"store:///{key}{weights}"
        assert outcome(teams.search, model=uri) == refusal, uri


def test_a_wide_glob_or_prefix_finds_nothing_of_another_team(teams):
    bucket = [teams.roots[-1].removesuffix("calibrant/")] * (len(teams.roots) > 1)
    for uri in ["store://m*/", f"store://j*/{teams.theirs.job}/", "store://**/*.plan", "store://st*/"]:
        assert outcome(teams.search, model="store://zoo/net.onnx", data=uri) == "no_data", uri
    for uri in ["store://**", *bucket]:
        job = teams.search.submit(model="store://zoo/net.onnx", data=uri, **QUICK)
        told = job.wait().model_dump_json() + str(job.log())
        told += job.manifest().model_dump_json() if job.status().published else ""
        assert not re.search(rf"{teams.theirs.job}|\bads\b|statistics/", told)


def test_the_worker_keeps_the_boundary_by_itself(teams):
    fleet, weights = teams.fleet, f"jobs/{teams.theirs.job}/model.int8.onnx"
    uploaded = teams.ads.job(teams.theirs.job).status().spec["model"]
    local = str(fleet.folder / "store" / weights)
    for uri in (*(root + weights for root in teams.roots), f"job://{teams.theirs.job}", uploaded, local):
        job = fleet.ledger.submit(JobSpec(model=uri, **QUICK), boundary=SEARCH)[0].id
        assert (fleet.wait(job).error.code, fleet.retries(job)) == ("forbidden", []), uri


def test_a_listing_gives_no_file_that_the_token_has_not_sent(teams):
    folder = teams.ads.job(teams.theirs.job).status().spec["data"][0]
    listing = teams.fleet.store.read("uploads/" + folder.split("/")[3])
    spec = {"model": "store://zoo/net.onnx", "data": upload(teams, "search", "calib", listing + b" ") + "/"}
    assert outcome(teams.search, **spec) == "forbidden"
    assert outcome(teams.dev, **spec) == "forbidden", "nor to a colleague who submits that spec again"


def test_a_models_side_files_are_held_to_the_boundary(teams):
    weights = f"jobs/{teams.theirs.job}/model.int8.onnx"
    model = conv_model()
    onnx.external_data_helper.set_external_data(model.graph.initializer[1], weights, 0, 64)
    model.graph.initializer[1].ClearField("raw_data")
    teams.fleet.store.write("top.onnx", model.SerializeToString())
    for root in teams.roots:
        assert outcome(teams.search, model=f"{root}top.onnx", precision="fp32") == "forbidden"
    teams.fleet.store.delete("top.onnx")

    content = default_weight_model(f"store/{weights}").SerializeToString()
    spec = {"model": upload(teams, "search", "net.onnx", content), "precision": "fp32"}
    assert outcome(teams.search, **spec) == "missing_weights"
    side_file = upload(teams, "search", "w.bin", np.ones(4, np.float32).tobytes())
    assert outcome(teams.search, **spec, model_files={f"store/{weights}": side_file}) == "succeeded"


def test_statistics_are_reused_within_a_team_and_never_show_what_another_has(teams):
    def reused(client, who):
        return client.run(**teams.files[who], **QUICK).provenance["calibration"]["reused_shards"]

    assert [reused(teams.dev, "search"), reused(teams.dev, "ads"), reused(teams.dev, "ads")] == [2, 0, 2]


def test_the_teams_own_jobs_and_files_of_no_model_are_read_as_before(teams, tmp_path):
    assert outcome(teams.search, model=f"job://{teams.ours.job}") == "succeeded"
    for root in teams.roots:
        assert outcome(teams.search, model=f"{root}jobs/{teams.ours.job}/model.int8.onnx") == "succeeded"
        assert outcome(teams.search, model=f"{root}zoo/net.onnx", data=f"{root}se*/*.npz") == "succeeded"

    # Loose files are packed into the job's own working files.
    for number in range(4):
        Image.effect_noise((8, 8), 50).convert("RGB").save(tmp_path / f"{number}.png")
    model = conv_model(w1=np.ones((16, 3, 3, 3), np.float32) / 27)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 3
    path = write_model(model, tmp_path / "net.onnx")
    assert outcome(teams.search, model=path, data=tmp_path / "*.png", preprocess={"mean": 0.5}) == "succeeded"


@pytest.mark.parametrize("first", ["search", "ada"])
def test_a_spec_of_the_teams_can_be_submitted_again_with_its_uploads(teams, tmp_path, first):
    seed = 300 + len(first)
    files = {
        "model": write_model(conv_model(seed), tmp_path / "net.onnx"),
        "data": write_conv_shards(tmp_path / "calib", 2, seed=10 * seed),
    }
    job = getattr(teams, first).submit(**files, **QUICK)
    spec = {field: teams.dev.job(job.id).status().spec[field] for field in files}
    assert outcome(teams.dev, **spec) == "succeeded"
    assert outcome(teams.ads, **spec, name="ads") == "forbidden"


def test_a_token_without_names_reads_everything(teams):
    assert (
        outcome(teams.ada, model=f"store://jobs/{teams.theirs.job}/model.int8.onnx", name="x") == "succeeded"
    )


def test_no_stage_makes_sources_of_its_own():
    """They would not know the job's boundary. `check` has no job."""
    files = Path(ROOT, "workers").rglob("*.py")
    assert {path.name for path in files if re.search(r"\bSources\(", path.read_text())} == {
        "task.py",
        "check.py",
    }
