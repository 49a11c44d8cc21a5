from itertools import pairwise
from pathlib import Path

import pytest

from calibrant.jobs.steps import Step
from calibrant.system.settings import Settings
from calibrant_workers.fleet import child_pool
from calibrant_workers.fleet.child_pool import ChildPool
from calibrant_workers.fleet.protocol import Request

COLLECT = Step(stage="collect", queue="calibrate")
MERGE = Step(stage="merge", queue="control")
CLASSIC = Step(stage="build", queue="build.tensorrt.sm75")


@pytest.fixture
def kept(tmp_path):
    """Say for each step after the first whether it got the same child as the one before."""
    children = ChildPool(Settings(home=tmp_path, lease_seconds=240), tmp_path)

    def kept(*steps):
        pids = []
        for step in steps:
            child = children.child_for(step)
            assert child.ask(Request(subject="tidy"), 60).problem is None
            pids.append(child.pid)
        return [before == after for before, after in pairwise(pids)]

    yield kept
    children.retire()


def test_a_classic_build_has_a_child_to_itself(kept):
    assert kept(COLLECT, MERGE, CLASSIC, MERGE) == [True, False, False]


def test_a_grown_child_stays_only_for_like_tasks(kept, monkeypatch):
    monkeypatch.setitem(child_pool._ROOMY, "cpu", 1)
    assert kept(COLLECT, COLLECT, MERGE) == [True, False]


def test_a_failure_quotes_nothing_that_the_task_before_printed(tmp_path):
    child = ChildPool(Settings(home=tmp_path), tmp_path).warm()
    output = Path(f"/proc/{child.pid}/fd/1")
    output.write_text("a line about ads.onnx\nhalf a line about ads.onnx")
    child.ask(Request(subject="tidy"), 60)
    output.write_text("its own words\n")
    message = child.failure("child_crashed", "it died").problem.message
    assert ("ads" in message, "its own words" in message) == (False, True)
