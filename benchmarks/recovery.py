"""How soon a fleet with the default settings reacts to a killed worker, a stopped one and a cancellation.

python -m benchmarks.recovery
"""

import os
import signal
import time

from benchmarks.local_fleet import local_fleet
from benchmarks.timing import print_table
from tests.support.fleet import Gate, is_running, scripted
from tests.support.servers import wait_for


def resumption(fleet, number):
    fleet.start_workers()
    gate = Gate(fleet.folder)
    job = fleet.submit(scripted(gate))
    os.kill(gate.arrival()[1], number)
    started = time.perf_counter()
    gate.arrival(attempt=2)
    seconds = time.perf_counter() - started
    gate.open()
    assert fleet.wait(job).state == "succeeded"
    return seconds


def cancellation(fleet):
    gate = Gate(fleet.folder)
    gate.open()
    job = fleet.submit(scripted(gate, fault="hang"))
    child, _ = gate.arrival()
    started = time.perf_counter()
    fleet.ledger.cancel(job)
    wait_for(lambda: not is_running(child))
    return time.perf_counter() - started


def main():
    with local_fleet(s3=True) as fleet:
        fleet.reconcile().start_workers()
        times = {
            "SIGKILL, until another worker runs the task": resumption(fleet, signal.SIGKILL),
            "SIGTERM, until another worker runs the task": resumption(fleet, signal.SIGTERM),
            "cancel, until native code has stopped": cancellation(fleet),
        }
    print_table(["", "seconds"], [[name, f"{seconds:.1f}"] for name, seconds in times.items()])


if __name__ == "__main__":
    main()
