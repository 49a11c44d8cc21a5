"""A short run of `benchmarks.chaos`, with each kind of fault once."""

import subprocess
import sys

import pytest

from benchmarks.havoc import WEIGHTS
from tests.support.fleet import ROOT


@pytest.mark.timeout(600)
def test_jobs_pass_through_every_kind_of_fault(minio_server):
    command = [sys.executable, "-m", "benchmarks.chaos", "--jobs", "40", "--faults", str(len(WEIGHTS))]
    result = subprocess.run([*command, "--workers", "2"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.endswith("0 lost, 0 doubled, 0 corrupt, 0 wrongly failed, 0 untold\n")
