"""What the first release left in a running fleet, and what its client can read.

fixtures/upgrades was written by that release. Never regenerate it: a new format adds files beside it.
"""

import json
import zipfile
from pathlib import Path

import pytest
from pydantic.json_schema import models_json_schema

from calibrant import bodies, catalog
from calibrant.jobs import records
from calibrant.jobs.steps import TASK_FORMAT, first_step, in_format
from calibrant.manifest import Manifest
from calibrant.spec import JobSpec
from tests.support.desk import DONE, Desk, job_spec, worker_record
from tests.support.fleet import scripted
from tests.support.servers import wait_for

SAMPLES = Path(__file__).parents[1] / "fixtures/upgrades"
LEDGER = json.loads((SAMPLES / "format-1-ledger.json").read_text())
SCHEMAS = json.loads((SAMPLES / "format-1-client.json").read_text())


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


def test_a_spec_is_stored_as_it_was_set_and_read_back_as_the_first_release_gave_it(fleet):
    whole = next(json.loads(c[2]) for c in LEDGER if c[1].startswith("calibrant:spec:") and "rtx3080" in c[2])
    given = {name: whole[name] for name in ("name", "model", "data", "method", "runtime")}
    given |= {"targets": [{"gpu": "rtx3080"}], "quality": {"min_sqnr_db": 10}}
    job, _ = fleet.ledger.submit(JobSpec(**given).with_sources(str))
    assert json.loads(fleet.ledger.spec(job.id)) == given
    assert job.spec == whole | {"precision": None}


def test_defaults_are_filled_in_at_every_depth(fleet):
    spec = job_spec(
        preprocess={"size": 8},
        inputs={"x": {"dtype": "uint8"}},
        quality={"outputs": {"y": {"min_agreement": 90}}},
        profiles=[{"x": "1x3"}],
    )
    assert fleet.ledger.submit(spec)[0].spec == spec.model_dump(mode="json")


@pytest.mark.parametrize(
    "newer", [{"quality": {"from_the_future": []}}, {"precision": "int4"}, {"targets": ["x9000"]}]
)
def test_a_worker_leaves_a_spec_that_it_cannot_read_to_a_newer_one(fleet, newer):
    desk, later = Desk(fleet.ledger), in_format("control", TASK_FORMAT + 1)
    job = fleet.submit(scripted())
    with fleet.ledger.database.connection() as redis:
        redis.set(f"calibrant:spec:{job}", json.dumps(json.loads(fleet.ledger.spec(job)) | newer))
    fleet.start_workers(stage_package="tests.support.stages")

    (wait,) = wait_for(lambda: fleet.ledger.get(job).waiting_for)
    assert (wait.queue, wait.tasks, "newer release" in wait.needs) == ("control", 1, True)
    assert fleet.ledger.events(job)[-1].message.endswith(wait.needs)
    assert fleet.run(scripted()).state == "succeeded"
    assert fleet.ledger.queues()[0] == records.Queue(name="control", queued=1, running=0, workers=1)

    desk.announce(worker_record(queues=[later]))
    assert fleet.ledger.get(job).waiting_for == []
    assert desk.finish(desk.claim("newer", [later], "ticket"), DONE)
    assert fleet.ledger.get(job).state == "succeeded"


def schemas(*kinds):
    return models_json_schema([(kind, "validation") for kind in kinds])[1]["$defs"]


def shape(schema):
    """Without what cannot stop a reader."""
    if isinstance(schema, dict):
        return {key: shape(value) for key, value in schema.items() if key not in ("description", "examples")}
    return schema


def test_the_first_releases_client_can_read_every_answer():
    """It ignores new fields, but refuses a new state, kind or precision, and a field that is gone."""
    answers = [records.JobPage, Manifest, catalog.PublishedEngine, bodies.EventPage, bodies.JobBatch]
    answers += [bodies.Fleet, bodies.ModelList, bodies.ModelHistory, bodies.Upload, bodies.MissingUploads]
    assert issubclass(catalog.Version, catalog.IndexEntry)
    present = json.loads(
        json.dumps(schemas(*answers)).replace("/Version", "/IndexEntry").replace("/SubmittedJob", "/Job")
    )
    present["IndexEntry"] = present["Version"]
    for name in SCHEMAS.keys() - schemas(JobSpec).keys():
        for field, then in SCHEMAS[name]["properties"].items():
            assert shape(present[name]["properties"][field]) == shape(then), f"{name}.{field}"


def test_the_first_releases_workers_can_read_every_spec():
    """They fail what they cannot read, so a spec with anything new needs a first step of a later format."""
    assert [first_step(job_spec(quality={"metrics": each})).format for each in ([], ["ctc"])] == [1, 2]
    assert "metrics" not in job_spec(quality={"metrics": []}).model_dump_json()
    present = schemas(JobSpec)
    del present["Metric"], present["JsonValue"], present["Quality"]["properties"]["metrics"]
    raw = {"config": "store://c", "tokenizer": "store://t", "column": "a", "sample_rate": 8000}
    raw |= {"normalize": True, "max_length": 8, "padding": "longest"}
    new = [
        {"precision": "auto"},
        {"targets": [{"gpu": "t4", "precision": "auto"}]},
        {"quality": {"min_speedup": 1}},
        {"baseline": "production", "eval_data": "store://d/"},
        {"promote": "production", "targets": ["t4"]},
        *({"preprocess": {name: value}} for name, value in raw.items()),
    ]
    assert first_step(job_spec(preprocess={"size": 8})).format == 1
    for name in raw:
        del present["Preprocess"]["properties"][name]
    assert [first_step(job_spec(**each)).format for each in new] == [2] * len(new)
    del present["Quality"]["properties"]["min_speedup"], present["Quality"]["properties"]["max_baseline_drop"]
    assert first_step(job_spec(class_names=["a", "b"])).format == 3
    del present["JobSpec"]["properties"]["class_names"]
    del present["JobSpec"]["properties"]["baseline"], present["JobSpec"]["properties"]["promote"]
    present["JobSpec"]["properties"]["precision"] = SCHEMAS["JobSpec"]["properties"][
        "precision"
    ]  # Not stored if unset.
    present["Target"]["properties"]["precision"]["anyOf"][0]["enum"].remove("auto")
    assert shape(present) == shape({name: SCHEMAS.get(name) for name in present})
