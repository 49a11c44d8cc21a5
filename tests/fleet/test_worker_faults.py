"""Workers that are paused, stopped, hung or busy."""

import os
import signal
import time

import pytest

from calibrant.errors import CalibrantError
from calibrant.system.liveness import check_workers, workers_folder
from tests.support.fleet import is_running, log_lines, scripted
from tests.support.messages import lacks
from tests.support.servers import wait_for


def test_a_paused_worker_that_wakes_too_late_changes_nothing(fleet, gate):
    (sleeper,) = fleet.start_workers()
    job = fleet.submit(scripted(gate))
    paused = gate.arrival()
    for pid in paused:
        os.kill(pid, signal.SIGSTOP)
    gate.open()
    fleet.start_workers()
    ended = fleet.wait(job)
    assert (ended.state, fleet.retries(job)) == ("succeeded", ["worker_lost"])
    wait_for(lambda: not list(fleet.store.list(f"work/{job}/")))
    published, events = list(fleet.store.list(f"jobs/{job}/")), fleet.ledger.events(job)

    # The child wakes first, so that it really writes its result before its worker can stop it.
    os.kill(paused[0], signal.SIGCONT)
    wait_for(lambda: [info for info in fleet.store.list(f"work/{job}/0002-act/") if "/1-" in info.key])
    os.kill(paused[1], signal.SIGCONT)
    wait_for(lambda: "task_taken_away" in [line["event"] for line in log_lines(sleeper)])
    assert fleet.read(job, "part-0.txt") == b"part 0, attempt 2"
    assert (list(fleet.store.list(f"jobs/{job}/")), fleet.ledger.events(job)) == (published, events)
    assert fleet.ledger.get(job) == ended


def test_sigterm_hands_work_back_without_waiting_for_the_lease(fleet, gate):
    (worker,) = fleet.start_workers(lease_seconds=3600)
    job = fleet.submit(scripted(gate))
    child, _ = gate.arrival()
    assert check_workers(fleet.settings) == 1
    worker.terminate()
    assert worker.wait(30) == 0
    assert not is_running(child)
    assert (fleet.retries(job), fleet.ledger.workers()) == (["handed_back"], [])
    assert [wait.queue for wait in fleet.ledger.get(job).waiting_for] == ["calibrate"]
    assert list(workers_folder(fleet.settings).iterdir()) == []
    with pytest.raises(CalibrantError, match="no worker"):
        check_workers(fleet.settings)

    gate.open()
    fleet.start_workers(1, "--queues", "control,calibrate")
    assert fleet.wait(job).state == "succeeded"


def test_a_hung_child_is_killed_and_says_where_it_was(fleet):
    # With leases this long the workers never look for themselves, so only Celery can wake the second one.
    fleet.start_workers(1, "--queues", "control", lease_seconds=3600)
    fleet.start_workers(1, "--queues", "calibrate", lease_seconds=3600, stall_seconds=1, max_attempts=2)
    job = fleet.run(scripted(fault="hang"))
    assert (job.error.code, fleet.retries(job.id)) == ("child_hung", ["child_hung"])
    assert not lacks(job.error.message, "1 s", "CALIBRANT_STALL_SECONDS", "act.py")


def test_a_job_that_no_worker_can_take_says_so_until_its_deadline(fleet):
    job = fleet.submit(scripted(spec={"deadline_seconds": 1}))
    event = fleet.ledger.events(job)[1]
    assert (event.kind, '"control"' in event.message, "release" in event.message) == ("waiting", True, False)
    error = fleet.wait(job).error
    assert (error.code, "control" in error.message) == ("deadline_exceeded", True)


def test_a_worker_busy_with_short_tasks_stays_listed(fleet):
    (worker,) = fleet.start_workers(lease_seconds=1.5)
    job = fleet.submit(scripted(tasks=150, seconds=0.02))
    while not fleet.ledger.get(job).ended:
        assert [each.pid for each in fleet.ledger.workers()] == [worker.pid]
        time.sleep(0.05)
