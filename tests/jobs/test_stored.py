"""What an earlier release left in Redis. format-1.json is never written again; a new format adds a file."""

import json
from pathlib import Path

import pytest

from calibrant.errors import CalibrantError
from calibrant.jobs.steps import Outcome
from calibrant.spec import JobSpec
from tests.support.desk import DONE


@pytest.fixture
def jobs(ledger):
    """Replay the commands that recreate the ledger, and return its jobs by name."""
    with ledger.database.connection() as redis:
        for command in json.loads(Path(__file__).with_name("format-1.json").read_text()):
            redis.execute_command(*command)
    return {job.name: job.id for job in ledger.list_jobs().jobs}


def test_an_ended_job_of_format_1_opens(ledger, jobs):
    job = ledger.get(jobs["ended"])
    assert (job.state, job.error.code, job.labels, job.webhook.state) == (
        "failed",
        "bad_data",
        {"team": "a"},
        "pending",
    )
    assert [(stage.stage, stage.state) for stage in job.progress] == [("plan", "done"), ("collect", "failed")]
    assert JobSpec.model_validate(job.spec).model == "s3://models/m.onnx"
    assert ledger.events(job.id)[-1].final
    assert ledger.list_jobs(labels={"team": "a"}, state="failed", search="END").jobs[0].id == job.id
    ledger.delete(job.id)


def test_an_unfinished_job_of_format_1_runs_on(ledger, desk, jobs):
    desk.reconcile()
    while (lease := desk.take()).parallel:
        desk.finish(lease, Outcome(value=lease.step.payload))
    assert [result.value for result in lease.inputs] == [{"n": 0}, {"n": 1}, {"n": 2}]
    desk.finish(lease, DONE)
    assert ledger.get(jobs["unfinished"]).state == "succeeded"


def test_a_newer_format_is_refused_in_words(ledger, jobs):
    with ledger.database.connection() as redis:
        redis.hset(f"calibrant:job:{jobs['ended']}", "format", 99)
    with pytest.raises(CalibrantError, match="newer Calibrant"):
        ledger.get(jobs["ended"])
    assert [job.name for job in ledger.list_jobs().jobs] == ["unfinished"]
