"""The whole service: HTTP, separate workers, Redis, MinIO and real engine builds."""

import hashlib
import json
import os
import signal

import httpx
import pytest

from tests.support.fleet import Gate, is_running
from tests.support.servers import wait_for


def test_a_job_over_http_gives_an_engine_to_download(fleet, tmp_path):
    server = fleet.start_server(submit_tokens=["a-token-for-this-test"])
    fleet.start_workers(1, "--queues", "control,calibrate", stage_package="calibrant_workers.pipeline.stages")
    fleet.start_workers(1, "--queues", "build", stage_package="calibrant_workers.pipeline.stages")
    spec = fleet.upload_conv_job(tmp_path)
    body = {
        "name": "conv",
        "model": spec.model,
        "data": spec.data,
        "method": "max",
        "targets": ["t4", "rtx3080"],
    }
    headers = {"Authorization": "Bearer a-token-for-this-test"}
    with httpx.Client(base_url=server.url, headers=headers, follow_redirects=True, timeout=200) as http:
        accepted = http.post("/v1/jobs", json=body)
        assert accepted.status_code == 202
        job = f"/v1/jobs/{accepted.json()['id']}"
        assert '"state":"succeeded"' in http.get(f"{job}/events").text.strip().split("\n\n")[-1]
        manifest = http.get(f"{job}/artifacts").json()
        assert (manifest["state"], manifest["quality"]["passed"]) == ("succeeded", True)
        hashes = {file["path"]: file["sha256"] for file in manifest["files"]}
        assert [engine["target"] for engine in manifest["engines"]] == ["sm75", "sm86"]
        for engine in manifest["engines"]:
            plan = http.get(f"{job}/artifacts/{engine['path']}").content
            assert plan.startswith(b"vtrt")
            assert hashlib.sha256(plan).hexdigest() == hashes[engine["path"]]
        assert http.get("/v1/models/conv/engine?gpu=rtx3080").content == plan
    server.terminate()
    assert server.wait(30) == 0


@pytest.mark.timeout(400)
def test_workers_killed_mid_shard_and_mid_build_change_no_range(fleet, tmp_path):
    spec = fleet.upload_conv_job(tmp_path, shards=6)
    fleet.start_workers(3)

    def run_with_a_kill(stage, **changes):
        gate = Gate(tmp_path)
        job = fleet.submit(type(spec)(**spec.model_dump() | changes | {"labels": gate.labels(stage)}))
        child, worker = gate.arrival()
        os.kill(worker, signal.SIGKILL)
        wait_for(lambda: not is_running(child), seconds=5, what="the child to die with its worker")
        gate.open()
        assert (fleet.wait(job).state, fleet.retries(job)) == ("succeeded", ["worker_lost"])
        return job

    def ranges(job):
        return json.loads(fleet.read(job, "ranges.json"))["tensors"]

    disturbed = run_with_a_kill("collect")
    built = run_with_a_kill("build", targets=["t4"])
    assert fleet.read(built, "engines/sm75/model.plan").startswith(b"vtrt")
    assert sum(info.key.endswith(".json") for info in fleet.store.list("models/")) == 1

    records = [info.key for info in fleet.store.list("statistics/")]
    assert len(records) == 6
    for key in records:  # Or the undisturbed job would reuse what the disturbed one collected.
        fleet.store.delete(key)
    assert ranges(disturbed) == ranges(built) == ranges(fleet.run(spec).id)


@pytest.mark.timeout(400)
def test_a_search_shows_its_steps_and_survives_a_kill_with_the_same_graphs(fleet, tmp_path):
    spec = fleet.upload_conv_job(tmp_path, method="auto")
    fleet.start_workers(2)

    def held_in_evaluation():
        gate = Gate(tmp_path)
        job = fleet.submit(spec.model_copy(update={"labels": gate.labels("evaluate")}))
        child, worker = gate.arrival()
        wait_for(lambda: steps(job).get("evaluate") == "running")
        assert steps(job)["tune"] == "done"
        return job, gate, child, worker

    def steps(job):
        return {row.stage: row.state for row in fleet.ledger.get(job).progress}

    job, gate, _, worker = held_in_evaluation()
    os.kill(worker, signal.SIGKILL)
    gate.open()
    assert (fleet.wait(job).state, fleet.retries(job)) == ("succeeded", ["worker_lost"])
    assert set(steps(job).values()) == {"done"}
    assert fleet.read(job, "model.int8-fp16.onnx") == fleet.read(fleet.run(spec).id, "model.int8-fp16.onnx")

    job, _, child, _ = held_in_evaluation()
    fleet.ledger.cancel(job)
    wait_for(lambda: not is_running(child))
    assert steps(job)["evaluate"] == "cancelled"
