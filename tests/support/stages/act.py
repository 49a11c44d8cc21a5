"""A parallel task that does what the job's script says."""

import ctypes
import os
import sys
import time

import numpy as np

from calibrant.errors import CalibrantError, TransientError
from calibrant.record import StoredFile
from calibrant_workers.pipeline.task import Order
from tests.support.stages import wait_at


class Act(Order):
    number: int
    script: dict


def split(task, state):
    script = state.plan.provenance["script"]
    return [Act(number=number, script=script) for number in range(script.get("tasks", 1))]


def run(task, order: Act) -> StoredFile:
    script = order.script
    if gate := task.spec.labels.get("gate"):
        wait_at(gate, task)
    time.sleep(script.get("seconds", 0))
    if fault := os.environ.get("FAULT_OF_THIS_WORKER"):
        FAULTS[fault](task)
    if "fault" in script and task.attempt <= script.get("times", 99):
        print(f"last words of attempt {task.attempt}", file=sys.stderr)
        FAULTS[script["fault"]](task)
    signature = f", by {os.getppid()}" * script.get("signed", False)
    return task.save("part.txt", f"part {order.number}, attempt {task.attempt}{signature}".encode())


def join(task, state, results):
    return state.replace(artifacts={f"part-{number}.txt": file for number, file in enumerate(results)})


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
    "weights": lambda task: np.zeros(4 << 20, np.float32).tofile(task.scratch / "weights"),
    "bug": lambda task: {}["missing"],
    "refuse": lambda task: _raise(CalibrantError("bad_data", "the data does not fit")),
    "outage": lambda task: _raise(TransientError("store_unavailable", "the store does not answer")),
}
