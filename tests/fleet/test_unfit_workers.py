"""A worker that is wrongly set up, or broken, fails no job. It says so, stands back, and returns."""

import httpx
import pytest

from calibrant.errors import CalibrantError
from calibrant.system.liveness import check_workers
from tests.support.fleet import scripted, small_disk
from tests.support.messages import lacks
from tests.support.proxy import FaultyProxy
from tests.support.servers import wait_for


def states(fleet, count, **script):
    jobs = [fleet.submit(scripted(**script)) for _ in range(count)]
    return {fleet.wait(job).state for job in jobs}


def test_a_worker_with_stale_keys_takes_no_work_says_why_and_returns_with_new_ones(fleet, tmp_path):
    credentials = tmp_path / "credentials"
    credentials.write_text("[default]\naws_access_key_id=testing\naws_secret_access_key=stale\n")
    from_file = {"AWS_ACCESS_KEY_ID": "", "AWS_SHARED_CREDENTIALS_FILE": str(credentials)}
    (stale,) = fleet.start_workers(environment=from_file, scratch=tmp_path / "stale")
    (sound,), server = fleet.start_workers(), fleet.start_server()
    assert states(fleet, 30) == {"succeeded"}

    listed = {
        each["pid"]: each["problem"] for each in httpx.get(f"{server.url}/v1/workers").json()["workers"]
    }
    assert (listed[stale.pid]["code"], listed[sound.pid]) == ("access_denied", None)
    assert 'calibrant_worker_unfit{code="access_denied"' in httpx.get(f"{server.url}/metrics").text
    its_machine = fleet.settings.replace(scratch=tmp_path / "stale")
    assert check_workers(its_machine) == check_workers(fleet.settings, ready=True) == 1
    with pytest.raises(CalibrantError, match="credentials"):
        check_workers(its_machine, ready=True)

    sound.kill()
    credentials.write_text(credentials.read_text().replace("stale", "testing-secret"))
    assert states(fleet, 1) == {"succeeded"}
    assert (fleet.problems(), check_workers(its_machine, ready=True)) == ({}, 1)


def test_keys_that_go_stale_under_a_task_cost_it_one_attempt(fleet, minio_server, gate):
    with FaultyProxy(minio_server.port) as proxy:
        (worker,) = fleet.start_workers(environment={"AWS_ENDPOINT_URL": proxy.endpoint})
        job = fleet.submit(scripted(gate))
        gate.arrival()
        proxy.fault = lambda method, path: 403
        gate.open()
        assert wait_for(fleet.problems)[worker.pid].code == "access_denied"
        fleet.start_workers()
        assert (fleet.wait(job).state, fleet.retries(job)) == ("succeeded", ["access_denied"])


@pytest.mark.parametrize("suffix", ["-typo", None])
def test_a_worker_on_another_store_is_refused(fleet, suffix):
    job = fleet.submit(scripted())
    (worker,) = fleet.start_workers(store_url=suffix and fleet.settings.store_url + suffix)
    problem = wait_for(fleet.problems)[worker.pid]
    assert problem.code == "wrong_store"
    assert not lacks(problem.message, fleet.settings.store_url, "CALIBRANT_STORE_URL")
    assert fleet.ledger.get(job).state == "queued"
    fleet.start_workers()
    assert (fleet.wait(job).state, fleet.read(job, "part-0.txt")) == ("succeeded", b"part 0, attempt 1")


@pytest.mark.parametrize("fault", ["abort", "bug"])
def test_a_worker_that_keeps_failing_where_others_succeed_rests(fleet, fault):
    (broken,) = fleet.start_workers(1, "--queues", "calibrate", environment={"FAULT_OF_THIS_WORKER": fault})
    fleet.start_workers()
    jobs = []

    def problems_under_load():
        """A new child starts slowly on a busy machine, so any fixed amount of work could run out first."""
        if not jobs or fleet.ledger.get(jobs[-1]).ended:
            jobs.append(fleet.submit(scripted(tasks=20, seconds=0.1)))
        return fleet.problems()

    assert "other workers can do" in wait_for(problems_under_load, 180)[broken.pid].message
    assert {fleet.wait(job).state for job in jobs} == {"succeeded"}
    wait_for(lambda: not fleet.problems())


def test_broken_jobs_stop_no_worker(fleet):
    fleet.start_workers(2)
    assert states(fleet, 3, fault="bug") == {"failed"}
    assert (states(fleet, 1), fleet.problems()) == ({"succeeded"}, {})


def test_weights_too_large_for_one_disk_are_tried_again_and_fail_in_words(fleet, tmp_path):
    (worker,) = fleet.start_workers(max_interruptions=2, **small_disk(tmp_path, "8m").options)
    job = fleet.run(scripted(fault="weights"))
    assert (job.state, job.error.code, fleet.retries(job.id)) == ("failed", "disk_full", ["disk_full"])
    assert "CALIBRANT_SCRATCH" in job.error.message
    assert (states(fleet, 1), worker.poll()) == ({"succeeded"}, None)
    fleet.start_workers()
    assert states(fleet, 2, fault="weights") == {"succeeded"}


def test_a_job_waits_for_a_worker_whose_disk_is_full_to_get_room(fleet, tmp_path):
    disk = small_disk(tmp_path, "8m")
    (worker,) = fleet.start_workers(max_interruptions=1, **disk.options)
    assert states(fleet, 1) == {"succeeded"}
    filler = disk.fill(worker)
    job = fleet.submit(fleet.upload_conv_job(tmp_path))
    assert wait_for(fleet.problems)[worker.pid].code == "disk_full"
    filler.unlink()
    assert (fleet.wait(job).state, fleet.retries(job)) == ("succeeded", ["disk_full"])
