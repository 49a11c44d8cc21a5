"""What the first release left in a running fleet.

fixtures/upgrades was written by that release. Never regenerate it: a new format adds files beside it.
"""

import json
import zipfile
from pathlib import Path

from calibrant.spec import JobSpec
from tests.support.desk import job_spec

SAMPLES = Path(__file__).parents[1] / "fixtures/upgrades"
LEDGER = json.loads((SAMPLES / "format-1-ledger.json").read_text())


def test_jobs_that_the_first_release_left_unfinished_finish(fleet):
    with zipfile.ZipFile(SAMPLES / "format-1-store.zip") as store:
        store.extractall(fleet.store.root)
    with fleet.ledger.database.connection() as redis:
        for command in LEDGER:
            redis.execute_command(*command)
    ids = {job.name: job.id for job in fleet.ledger.list_jobs().jobs}
    assembled = {
        name: next(fleet.store.root.glob(f"work/{ids[name]}/*/*/manifest.json")).read_bytes()
        for name in ("publishing", "published")
    }
    fleet.reconcile().start_workers()
    jobs = {name: fleet.wait(job) for name, job in ids.items()}

    assert {(job.state, job.published) for job in jobs.values()} == {("succeeded", True)}
    assert {stage.state for job in jobs.values() for stage in job.progress} == {"done"}
    assert {name: fleet.retries(job).count("started_again") for name, job in ids.items()} == {
        "queued": 0,
        "collecting": 1,
        "searching": 1,
        "building": 1,
        "publishing": 0,
        "published": 0,
    }
    assert {name: fleet.read(ids[name], "manifest.json") for name in assembled} == assembled
    assert fleet.read(ids["building"], "engines/sm86/model.plan").startswith(b"vtrt")
    before, after = (json.loads(fleet.read(ids[name], "ranges.json")) for name in ("published", "collecting"))
    assert after["tensors"]["x"] == before["tensors"]["x"]
    assert {(queue.queued, queue.running) for queue in fleet.ledger.queues()} == {(0, 0)}


def test_a_spec_is_stored_as_it_was_set_and_read_back_whole(fleet):
    whole = next(json.loads(c[2]) for c in LEDGER if c[1].startswith("calibrant:spec:") and "rtx3080" in c[2])
    given = {name: whole[name] for name in ("name", "model", "data", "method", "runtime")}
    given |= {"targets": [{"gpu": "rtx3080"}], "quality": {"min_sqnr_db": 10}}
    job, _ = fleet.ledger.submit(JobSpec(**given).with_sources(str))
    assert json.loads(fleet.ledger.spec(job.id)) == given
    assert job.spec == JobSpec(**given).model_dump(mode="json")
    assert not JobSpec(**whole).quality.sets_limit


def test_defaults_are_filled_in_at_every_depth(fleet):
    spec = job_spec(
        preprocess={"size": 8},
        inputs={"x": {"dtype": "uint8"}},
        quality={"outputs": {"y": {"min_agreement": 90}}},
        profiles=[{"x": "1x3"}],
    )
    assert fleet.ledger.submit(spec)[0].spec == spec.model_dump(mode="json")
