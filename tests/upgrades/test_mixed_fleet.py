"""The released commit's own client, server and workers, beside today's."""

import json
import os
import subprocess
import sys

import httpx
import pytest

from calibrant.jobs.steps import TASK_FORMAT
from calibrant.sources.boundary import Boundary
from calibrant.spec.quality import Quality
from calibrant.store.published import artifact_key
from tests.support.api import engine
from tests.support.desk import Desk
from tests.support.servers import wait_for

PIPELINE = """
import sys
import calibrant
from calibrant.bodies import Fleet

assert "released" in calibrant.__file__
client = calibrant.Client(sys.argv[1])
theirs = client.job(sys.argv[2])
assert (theirs.wait().spec["precision"], list(theirs.events())[-1].final) == ("int8", True)
assert theirs.download("theirs").engines[0].precision == "int8"
assert client.download_engine("net", "t4", "model.plan").job == client.versions("net")[0].job == theirs.id
assert [model.name for model in client.models()] == ["net"]
assert isinstance(client.fleet(), Fleet)

ours = client.submit("store://zoo/net.onnx", targets=["t4"], precision="fp16")
again = client.submit(ours.status().spec)
assert [job.id for job in client.jobs()] == [again.id, ours.id, theirs.id]
assert ours.cancel().state == "cancelled"
"""


def conv_job(fleet, folder):
    return fleet.upload_conv_job(folder).with_sources(
        lambda uri: uri.replace(f"{fleet.store.root}/", "store://")
    )


def test_the_released_client_works_beside_jobs_with_fields_that_it_does_not_know(api, released, tmp_path):
    job = api.submit()
    with api.ledger.database.connection() as redis:
        spec = json.loads(redis.get(f"calibrant:spec:{job}"))
        redis.set(
            f"calibrant:spec:{job}",
            json.dumps(
                spec | {"promote": "production", "precision": "auto", "quality": {"metrics": ["ctc"]}}
            ),
        )
    manifest = api.finish(engines=[engine(details={"kernels": {"total": 1}})]).model_dump()
    cosine = {"type": "embedding", "output": "y", "value": 99.9, "float_value": 100, "against": "float"}
    manifest["quality"]["metrics"] = [cosine]
    api.store.write(artifact_key(job), json.dumps(manifest).encode())
    command = [sys.executable, "-c", PIPELINE, api.url, job]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | released, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_released_workers_run_a_new_servers_job_but_leave_what_a_new_worker_began(fleet, released, tmp_path):
    spec = conv_job(fleet, tmp_path)
    fleet.reconcile().start_workers(1, "--queues", "calibrate", environment=released)
    (old,) = fleet.start_workers(1, "--queues", "control", environment=released)
    before = fleet.run(spec)
    assert before.state == "succeeded"

    old.terminate()
    old.wait()
    fleet.start_workers(1, "--queues", "control")
    job = fleet.submit(spec)
    (wait,) = wait_for(lambda: fleet.ledger.get(job).waiting_for)
    assert (wait.queue, "newer release" in wait.needs) == ("calibrate", True)
    assert fleet.ledger.events(job)[-1].message.endswith(wait.needs)
    assert sorted(worker.task_format for worker in fleet.ledger.workers()) == [1, TASK_FORMAT]

    fleet.start_workers(1, "--queues", "calibrate")
    assert (fleet.wait(job).state, fleet.retries(job)) == ("succeeded", [])
    assert fleet.read(job, "model.int8.onnx") == fleet.read(before.id, "model.int8.onnx")


@pytest.mark.parametrize("new", [{"quality": Quality(metrics=["segmentation"])}, {"precision": "auto"}])
def test_released_workers_leave_a_job_with_a_new_field_to_new_ones(fleet, released, tmp_path, new):
    spec = conv_job(fleet, tmp_path)
    fleet.reconcile().start_workers(1, environment=released)
    job = fleet.submit(spec.model_copy(update=new))
    (wait,) = wait_for(lambda: fleet.ledger.get(job).waiting_for)
    assert (wait.queue, "newer release" in wait.needs) == ("control", True)
    fleet.start_workers()
    assert fleet.wait(job).state == "succeeded"


def test_released_workers_leave_a_job_with_a_boundary_to_those_that_keep_it(fleet, released, tmp_path):
    fleet.reconcile().start_workers(1, environment=released)
    job = fleet.ledger.submit(conv_job(fleet, tmp_path), boundary=Boundary(token="a", names=["a-*"]))[0].id
    (wait,) = wait_for(lambda: fleet.ledger.get(job).waiting_for)
    assert (wait.queue, "newer release" in wait.needs) == ("control", True)


def test_a_released_server_follows_and_cancels_new_workers_jobs(fleet, released, tmp_path):
    body = conv_job(fleet, tmp_path)
    with httpx.Client(base_url=fleet.start_server(environment=released).url, trust_env=False) as http:
        fleet.start_workers(1, "--queues", "control")
        cancelled, kept = (
            http.post("/v1/jobs", json=body.model_dump(mode="json")).json()["id"] for _ in "ab"
        )
        wait_for(
            lambda: all(http.get(f"/v1/jobs/{job}").json()["stage"] == "collect" for job in (cancelled, kept))
        )
        assert http.post(f"/v1/jobs/{cancelled}/cancel").json()["state"] == "cancelled"
        fleet.start_workers(1, "--queues", "calibrate")
        wait_for(lambda: http.get(f"/v1/jobs/{kept}").json()["published"])

    Desk(fleet.ledger).reconcile()  # Or an autoscaler would see the cancelled task for ever.
    assert {(queue.queued, queue.running) for queue in fleet.ledger.queues()} == {(0, 0)}
