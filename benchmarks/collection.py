"""The collect stage against a plain forward pass over the same samples.

    python -m benchmarks.collection WORKLOAD --peers PYTHON
    python -m benchmarks.collection WORKLOAD --device cuda --samples 8192 --shard-size 128

WORKLOAD holds model.onnx and calib/. The stage's real tasks run in turn, as on one worker: they read the
shards from a folder, count, and store a record for each. The floor has its inputs in memory, or on the GPU,
and is the quickest of the ways to batch them that are tried. Both have their sessions loaded.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks import speed_peers, timing
from calibrant.system.settings import Settings
from calibrant_workers.inference.providers import release_collector
from calibrant_workers.inference.session import open_session
from calibrant_workers.pipeline.driver import read_state
from calibrant_workers.pipeline.shard_records import PREFIX
from calibrant_workers.resources import thread_count
from tests.support.pipeline import InProcessJob

GPU_BATCHES = (32, 64)


class OneWorker(InProcessJob):
    def task(self):
        return replace(super().task(), calibrators=lambda: [self.settings.device])


class DeviceForward:
    """Plain forward passes over a batch that is already on the GPU, queued without waiting in between."""

    def __init__(self, model, feeds, settings):
        self._session = open_session(model, settings)
        self._values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(feeds[name], "cuda") for name in feeds}
        self.inputs = {
            name: (array.dtype.type, array.shape, self._values[name].data_ptr())
            for name, array in feeds.items()
        }
        self._binding = self._session.io_binding()
        for name, value in self._values.items():
            self._binding.bind_ortvalue_input(name, value)
        for output in self._session.get_outputs():
            self._binding.bind_output(output.name, "cuda")
        self._queued = onnxruntime.RunOptions()
        self._queued.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def run(self, times):
        for _ in range(times):
            self._session.run_with_iobinding(self._binding, self._queued)
        self._binding.synchronize_outputs()


def planned(root, workload, data, settings):
    """Return the job with the outcome of planning, then the planned model and its observed tensors."""
    settings = settings.replace(home=root / "home", store_url=str(root / "store"), allow_local_paths=True)
    job = OneWorker(root, settings, model=(workload / "model.onnx").absolute(), data=data.absolute())
    outcome = job.run_step(job.step)
    task = job.task()
    plan = read_state(task, outcome.parallel[0], []).plan
    return (job, outcome), task.fetch_model(plan.model), plan.observed


def cpu_floors(model, shards, settings):
    """Return ways to run the model over the shards, as functions by name."""
    threads = thread_count(settings)
    shared, single = open_session(model, settings), open_session(model, settings, threads=1)

    def side_by_side(batches):
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda feeds: single.run(None, feeds), batches))

    for session in (shared, single):
        session.run(None, shards[0])
    return {
        "Forward, a shard at a time": lambda: [shared.run(None, feeds) for feeds in shards],
        "Forward, a batch of 2 on each thread": lambda: side_by_side(timing.batches_of(shards, 2)),
    }


def gpu_floors(model, shards, settings, samples):
    def floor(size):
        batch = {name: np.concatenate([shard[name] for shard in shards])[:size] for name in shards[0]}
        forward = DeviceForward(model, batch, settings)
        forward.run(3)
        return lambda: forward.run(samples // size)

    return {f"Forward, batches of {size}": floor(size) for size in GPU_BATCHES}


def time_peers(python, model, data, tensors, scratch):
    names = scratch / "tensors.json"
    names.write_text(json.dumps(tensors))
    commands = {
        name: [python, speed_peers.__file__, "calibrate", name, model, data, names]
        for name in speed_peers.CALIBRATORS
    }
    return {name: float(subprocess.check_output(command).split()[-1]) for name, command in commands.items()}


def benchmark(args, scratch):
    settings, data = Settings(device=args.device), args.workload / "calib"
    timing.print_machine(settings)
    shards = timing.load_shards(data)
    if args.samples:
        data = timing.write_repeated(shards, scratch / "data", args.samples, args.shard_size)
    (job, outcome), model, tensors = planned(scratch, args.workload, data, settings)
    print(f"{len(tensors)} tensors, {len(list(data.iterdir()))} shards, {len(outcome.parallel)} tasks")

    def collect():
        shutil.rmtree(scratch / "store" / PREFIX, ignore_errors=True)
        for step in outcome.parallel:
            job.run_step(step)

    cold = timing.seconds(collect)
    if args.device == "cuda":
        floors = gpu_floors(model, shards, settings, args.samples)
    else:
        floors = cpu_floors(model, timing.load_shards(data), settings)
    times = timing.median_seconds(floors | {"Calibrant": collect}, args.repeats)
    times["Calibrant, loading the model too"] = cold
    times["Calibrant, every record reused"] = timing.seconds(
        lambda: [job.run_step(step) for step in outcome.parallel]
    )
    release_collector()
    if args.peers:
        times |= time_peers(args.peers, model, data, tensors, scratch)
    floor = min(times[name] for name in floors)
    timing.print_table(
        ["", "Seconds", "x forward"], [[name, f"{t:.2f}", f"{t / floor:.2f}"] for name, t in times.items()]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload", type=Path)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--samples", type=int, help="repeat the samples of calib/ up to this many")
    parser.add_argument("--shard-size", type=int, default=128, help="with --samples")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", type=Path, help="the Python of an environment made from peers.txt")
    args = parser.parse_args()
    if args.device == "cuda" and not args.samples:
        parser.error("--device cuda needs --samples")
    with tempfile.TemporaryDirectory() as scratch:
        benchmark(args, Path(scratch))


if __name__ == "__main__":
    main()
