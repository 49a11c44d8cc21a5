"""A parallel task that does what the job's script says."""

import ctypes
import os
import sys
import time

from calibrant.errors import CalibrantError, TransientError
from calibrant.jobs.steps import Outcome
from tests.support.stages import wait_at


def run(task):
    script = task.payload
    if gate := task.spec.labels.get("gate"):
        wait_at(gate, task)
    time.sleep(script.get("seconds", 0))
    if "fault" in script and task.attempt <= script.get("times", 99):
        print(f"last words of attempt {task.attempt}", file=sys.stderr)
        FAULTS[script["fault"]](task)
    stored = task.save("part.txt", f"part {script['number']}, attempt {task.attempt}".encode())
    return Outcome(value={"number": script["number"], "file": stored.model_dump()})


def _raise(error):
    raise error


def _swell(task):
    hoard = []
    while len(hoard) < 64:
        hoard.append(b"x" * 2**23)
        task.progress(0)
        time.sleep(0.01)
    time.sleep(600)


FAULTS = {
    "abort": lambda task: os.abort(),
    "exit": lambda task: os._exit(3),
    "kill": lambda task: os.kill(os.getpid(), 9),
    "hang": lambda task: ctypes.PyDLL(None).sleep(600),  # In native code, holding the interpreter's lock.
    "swell": _swell,
    "allocate": lambda task: bytearray(2**60),
    "bug": lambda task: {}["missing"],
    "refuse": lambda task: _raise(CalibrantError("bad_data", "the data does not fit")),
    "outage": lambda task: _raise(TransientError("store_unavailable", "the store does not answer")),
}
