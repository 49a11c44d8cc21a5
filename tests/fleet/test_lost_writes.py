"""Redis forgets its latest writes. The store is the truth about what was published."""

import hashlib
import json
import os
import signal

from tests.support.failover import losing_writes
from tests.support.fleet import Fleet, scripted
from tests.support.proxy import FaultyProxy
from tests.support.servers import wait_for


def is_whole(fleet, job):
    files = json.loads(fleet.read(job, "manifest.json"))["files"]
    return all(hashlib.sha256(fleet.read(job, each["path"])).hexdigest() == each["sha256"] for each in files)


def finish_and_sweep(fleet, job, gate):
    gate.open()
    assert fleet.wait(job).state == "succeeded"
    wait_for(lambda: not list(fleet.store.list(f"work/{job}/")))
    return list(fleet.store.list(f"jobs/{job}/"))


def test_a_job_that_was_published_succeeds_again(fleet, gate):
    fleet.start_workers()
    job = fleet.submit(scripted(gate, tasks=2))
    gate.arrival()
    with losing_writes(fleet.ledger):
        published = finish_and_sweep(fleet, job, gate)
    ended = fleet.wait(job)
    assert (ended.state, ended.error, ended.published) == ("succeeded", None, True)
    assert list(fleet.store.list(f"jobs/{job}/")) == published


def test_cancelling_a_job_whose_publication_was_forgotten_is_put_right(fleet, gate):
    (worker,) = fleet.start_workers()
    job = fleet.submit(scripted(gate))
    gate.arrival()
    with losing_writes(fleet.ledger):
        finish_and_sweep(fleet, job, gate)
        worker.kill()
    fleet.ledger.cancel(job)
    wait_for(lambda: fleet.ledger.get(job).state == "succeeded")


def test_a_job_whose_cancellation_was_forgotten_makes_its_swept_files_again(fleet, gate):
    fleet.start_workers()
    job = fleet.submit(scripted(gate, tasks=2))
    gate.arrival()
    with losing_writes(fleet.ledger):
        fleet.ledger.cancel(job)
        wait_for(lambda: not list(fleet.store.list(f"work/{job}/")))
    gate.open()
    assert (fleet.wait(job).state, is_whole(fleet, job)) == ("succeeded", True)
    assert "started_again" in fleet.retries(job)


def test_two_workers_that_hold_the_same_attempt_publish_no_mixture(tmp_path, redis_url, gate):
    with Fleet(tmp_path, redis_url, lease_seconds=30) as fleet:
        (control,) = fleet.start_workers(1, "--queues", "control")
        job = fleet.submit(scripted(gate, signed=True))
        wait_for(lambda: fleet.ledger.get(job).stage == "act")
        control.terminate()
        with losing_writes(fleet.ledger):
            fleet.start_workers(1, "--queues", "calibrate")
            first = gate.arrival()
            for pid in first:
                os.kill(pid, signal.SIGSTOP)
        gate.open()
        (second,) = fleet.start_workers(1, "--queues", "calibrate")
        wait_for(lambda: fleet.ledger.get(job).stage == "gather")

        def parts():
            return [fleet.store.read(i.key) for i in fleet.store.list("work/") if i.key.endswith("part.txt")]

        os.kill(first[0], signal.SIGCONT)
        wait_for(lambda: f"part 0, attempt 1, by {first[1]}".encode() in parts())
        fleet.start_workers(1, "--queues", "control")
        assert (fleet.wait(job).state, is_whole(fleet, job)) == ("succeeded", True)
        assert fleet.read(job, "part-0.txt") == f"part 0, attempt 1, by {second.pid}".encode()


def test_past_the_manifest_a_refusal_is_waited_out(fleet, minio_server, tmp_path):
    with FaultyProxy(minio_server.port) as proxy:
        proxy.inject(403, "PUT", "/models/")
        fleet.start_workers(environment={"AWS_ENDPOINT_URL": proxy.endpoint}, max_interruptions=1)
        job = fleet.submit(fleet.upload_conv_job(tmp_path, targets=["t4"], name="conv"))
        wait_for(lambda: len(fleet.retries(job)) > 4 or fleet.ledger.get(job).ended, 120)
        assert json.loads(fleet.read(job, "manifest.json"))["state"] == "succeeded"
        proxy.clear()
        assert fleet.wait(job).state == "succeeded"
    assert [info for info in fleet.store.list("models/conv/") if job in info.key]
