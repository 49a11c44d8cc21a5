"""A seeded, short form of `benchmarks.fuzz`. It has a process of its own, since it caps its memory."""

import subprocess
import sys

from tests.support.fleet import ROOT
from tests.support.fuzzing.targets import TARGETS


def test_every_spoilt_input_gives_a_result_or_one_of_our_errors():
    command = [sys.executable, "-m", "benchmarks.fuzz", "--inputs", "200"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    read = {name: int(count) for name, count, *_ in map(str.split, result.stdout.splitlines()[1:])}
    assert read.keys() == TARGETS.keys()
    assert min(read.values()) > 0, "the inputs are spoilt too much to reach the parser's depths"
