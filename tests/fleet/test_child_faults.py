"""Whatever a task does to its child, the job gets an answer and the one worker lives on."""

import time

import psutil
import pytest

from calibrant_workers.fleet.faults import explain
from tests.support.fleet import is_running, log_lines, scripted
from tests.support.messages import lacks
from tests.support.servers import wait_for


@pytest.fixture(scope="module")
def worker(shared_fleet):
    return shared_fleet.start_workers(max_attempts=2, max_interruptions=3, child_memory_limit=200 * 2**20)[0]


@pytest.fixture
def fleet(shared_fleet, worker):
    yield shared_fleet
    assert worker.poll() is None


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ("abort", "child_crashed", "Aborted"),
        ("exit", "child_crashed", "status 3"),
        ("kill", "out_of_memory", "killed"),
        ("swell", "out_of_memory", "over 200 MiB"),
    ],
)
def test_a_dying_child_gets_bounded_attempts_then_an_error_with_its_log(fleet, fault, code, words):
    job = fleet.run(scripted(fault=fault))
    assert (job.state, job.error.code, fleet.retries(job.id)) == ("failed", code, [code])
    assert not lacks(job.error.message, "act", "2 attempts", words, "last words of attempt 2")


@pytest.mark.parametrize(("fault", "code"), [("allocate", "out_of_memory"), ("outage", "store_unavailable")])
def test_a_fault_that_passes_costs_one_attempt(fleet, fault, code):
    job = fleet.run(scripted(fault=fault, times=1))
    assert (job.state, fleet.retries(job.id)) == ("succeeded", [code])
    assert fleet.read(job.id, "part-0.txt") == b"part 0, attempt 2"


def test_a_refusal_is_not_tried_again(fleet):
    job = fleet.run(scripted(fault="refuse"))
    assert (job.error.code, job.error.message, fleet.retries(job.id)) == (
        "bad_data",
        "the data does not fit",
        [],
    )


def test_a_bug_is_one_line_for_the_user_and_a_traceback_in_the_log(fleet, worker):
    job = fleet.run(scripted(fault="bug"))
    assert job.error.code == "internal_error"
    assert "KeyError: 'missing'" in job.error.message
    assert "\n" not in job.error.message

    def logged():
        return [line for line in log_lines(worker) if line.get("job") == job.id and line.get("traceback")]

    (line,) = wait_for(logged)
    assert (line["event"], line["task"], line["attempt"]) == ("task_failed", "0002-act", 1)
    assert "act.py" in line["traceback"]


def test_cancel_stops_native_work_within_five_seconds(fleet, gate):
    gate.open()
    job = fleet.submit(scripted(gate, fault="hang"))
    child, _ = gate.arrival()
    assert wait_for(lambda: fleet.ledger.workers()[0].job == job)
    fleet.ledger.cancel(job)
    wait_for(lambda: not is_running(child), seconds=5)
    assert fleet.run(scripted()).state == "succeeded"


def test_a_task_longer_than_its_lease_runs_once_and_its_work_files_are_swept(fleet, gate):
    job = fleet.submit(scripted(gate))
    gate.arrival()
    time.sleep(fleet.settings.lease_seconds * 1.5)
    assert fleet.ledger.get(job).progress[-1].done == 0.5
    gate.open()
    assert (fleet.wait(job).state, fleet.retries(job)) == ("succeeded", [])
    wait_for(lambda: not list(fleet.store.list(f"work/{job}/")))
    assert fleet.read(job, "part-0.txt") == b"part 0, attempt 1"


def test_a_small_job_overtakes_a_huge_one(fleet):
    huge = fleet.submit(scripted(tasks=2000, seconds=0.05))
    wait_for(lambda: fleet.ledger.get(huge).stage == "act")
    assert fleet.run(scripted(tasks=3)).state == "succeeded"
    assert fleet.ledger.cancel(huge).progress[-1].done < 200


def test_the_worker_itself_loads_no_numerical_library(fleet, worker):
    fleet.run(scripted())
    mapped = " ".join(region.path for region in psutil.Process(worker.pid).memory_maps())
    assert "pydantic_core" in mapped
    assert not [library for library in ("numpy", "onnx", "tensorrt") if library in mapped]


def test_a_file_that_may_not_be_read_is_not_called_a_bug(tmp_path):
    report = explain(PermissionError(13, "Permission denied", "/in/model.onnx"), "plan", tmp_path)
    assert (report.problem.code, report.fault, report.traceback) == ("access_denied", "environment", None)
    assert "/in/model.onnx" in report.problem.message
