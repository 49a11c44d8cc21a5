"""The most GPU memory that a default job takes, with its CUDA context, by the driver's own account.

python -m benchmarks.gpu_memory WORKLOAD... [options for calibrant run]
"""

import argparse
import re
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pynvml

from benchmarks import accuracy, timing


def used_gib(device, process):
    with suppress(psutil.NoSuchProcess):
        own = {each.pid for each in process.children(recursive=True)}
        using = pynvml.nvmlDeviceGetComputeRunningProcesses(device)
        return sum(each.usedGpuMemory for each in using if each.pid in own) / 2**30
    return 0


def measure(workload, device, options):
    peaks, started = {}, time.monotonic()
    with tempfile.TemporaryDirectory() as home, (log := Path(home, "log")).open("w") as file:
        environment = accuracy.fresh_environment(home) | {"CALIBRANT_DEVICE": "cuda"}
        command = [*accuracy.calibrant_command(workload, Path(home, "out")), *options]
        job = psutil.Popen(command, env=environment, stdout=file, stderr=subprocess.STDOUT)
        while job.poll() is None:
            stage = ["start", *re.findall(r"^ *[\d.]+s +(\w+)", log.read_text(), re.M)][-1]
            peaks[stage] = max(peaks.get(stage, 0), used_gib(device, job))
            time.sleep(0.05)
        if job.returncode or "on the CPU" in log.read_text():
            print(log.read_text())
    worst = sorted(peaks.items(), key=lambda each: -each[1])[:3]
    stages = ", ".join(f"{stage} {gib:.1f}" for stage, gib in worst)
    return [workload.name, job.returncode, f"{time.monotonic() - started:.0f}", f"{worst[0][1]:.1f}", stages]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", type=Path, nargs="+")
    args, options = parser.parse_known_args()
    pynvml.nvmlInit()
    device = pynvml.nvmlDeviceGetHandleByIndex(0)
    rows = [measure(workload, device, options) for workload in args.workloads]
    timing.print_table(["Model", "Status", "Seconds", "GiB", "By stage"], rows)


if __name__ == "__main__":
    main()
