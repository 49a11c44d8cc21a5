"""Upgrading a fleet that runs the released commit's own code, and a client beside a later server."""

import json

import httpx
import pytest

from calibrant.errors import SpecError
from calibrant.jobs.fleet_store import declare_store
from calibrant.store.published import artifact_key
from tests.support.api import engine
from tests.support.servers import wait_for


def problems(fleet):
    return {each.task_format: each.problem and each.problem.code for each in fleet.ledger.workers()}


def test_a_half_done_job_finishes_and_workers_of_another_format_take_no_work(fleet, released, tmp_path):
    spec = fleet.upload_conv_job(tmp_path).with_sources(
        lambda uri: uri.replace(f"{fleet.store.root}/", "store://")
    )
    body = spec.model_dump(mode="json", exclude_unset=True)
    with httpx.Client(base_url=fleet.start_server(environment=released).url, trust_env=False) as http:
        fleet.start_workers(1, "--queues", "control", environment=released)
        job = http.post("/v1/jobs", json=body).json()["id"]
        wait_for(lambda: fleet.ledger.get(job).stage == "collect")
    fleet.start_workers(1, "--queues", "calibrate")
    wait_for(lambda: problems(fleet) == {2: None, 3: "wrong_task_format"})
    with pytest.raises(
        SpecError, match="task format"
    ):  # As `calibrant run` asks, which must not stop a fleet.
        declare_store(fleet.ledger.database, fleet.store, fleet.settings, may_upgrade=False)

    fleet.reconcile()
    wait_for(lambda: problems(fleet) == {2: "wrong_store", 3: None})
    fleet.start_workers(1, "--queues", "control")
    assert (fleet.wait(job).state, fleet.retries(job)) == ("succeeded", ["started_again"])
    assert {(queue.queued, queue.running) for queue in fleet.ledger.queues()} == {(0, 0)}


def test_the_client_tolerates_fields_and_values_that_it_does_not_know(api):
    job = api.submit()
    manifest = api.finish(engines=[engine()]).model_dump() | {"signatures": []}
    manifest["engines"][0] |= {"precision": "int2", "runtime": "tensorrt-next"}
    manifest["quality_by_precision"] = {"int2": manifest["quality"] | {"precision": "int2"}}
    api.store.write(artifact_key(job), json.dumps(manifest).encode())
    read = api.client.job(job).manifest()
    assert (read.engines[0].runtime, read.quality_by_precision["int2"].precision) == ("tensorrt-next", "int2")
