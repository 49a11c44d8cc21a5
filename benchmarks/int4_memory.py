"""The peak memory of each step of an INT4 job, on a decoder with random weights at two depths.

    python -m benchmarks.int4_memory [WIDTH] [DEPTH] [DEEPER]
    python -m benchmarks.int4_memory --write FOLDER WIDTH DEPTH

It counts the process's own memory, and not the pages of weights that are mapped from a file.
With --write, it only writes the workload, for benchmarks.gpu_memory.
"""

import json
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import onnx
import psutil

from benchmarks.timing import print_table
from tests.support.decoders import decoder, tokens
from tests.support.pipeline import InProcessJob, write_shards


def write_workload(folder, width, depth):
    for start, split in ((0, "calib"), (4, "tune")):
        write_shards(folder / split, *(tokens(start + seed, shape=(2, 32)) for seed in range(4)))
    model = decoder(width, 3 * width, depth)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights")


def peaks(folder):
    """In MiB, by stage or step of the search."""
    spec = {"model": folder / "model.onnx", "data": folder / "calib", "eval_data": folder / "tune"}
    spec |= {"precision": "int4", "quality": {"min_sqnr_db": 0}}
    job, process, found = InProcessJob(folder, **spec), psutil.Process(), {}

    def watch():
        while job.step:
            stage, memory = "".join(job.stages[-1:]), process.memory_info()
            name = "".join(job.steps[-1:]) if stage == "quantize" else stage
            found[name] = max(found.get(name, 0), (memory.rss - memory.shared) >> 20)
            time.sleep(0.01)

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    job.finish()
    watcher.join()
    return found


def main(width=1024, *depths):
    columns = []
    for depth in depths or (8, 24):
        with tempfile.TemporaryDirectory() as name:
            write_workload(Path(name), width, depth)
            size = Path(name, "weights").stat().st_size >> 20
            command = [sys.executable, "-m", __spec__.name, "--measure", name]
            found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
            columns.append({"the weights": size, **found, "the whole job": max(found.values())})
    low, high = columns
    names = ("the weights", "plan", "sample", "tune", "evaluate", "measure", "the whole job")
    print_table(
        ("MiB", "shallow", "deep", "ratio"), [(n, low[n], high[n], f"{high[n] / low[n]:.2f}") for n in names]
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(peaks(Path(sys.argv[2]))))
    elif sys.argv[1:2] == ["--write"]:
        write_workload(Path(sys.argv[2]), *map(int, sys.argv[3:]))
    else:
        main(*map(int, sys.argv[1:]))
