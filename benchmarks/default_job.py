"""The whole default job on this machine's GPU, against a forward pass over its calibration data.

    python -m benchmarks.default_job WORKLOAD... [--cpu]

A WORKLOAD holds model.onnx, calib/ and tune/. Cold is `calibrant run` with no compiled kernel kept.
Warm is from submission to the end, on a worker that has done another job. `--cpu` also runs the job on the
CPU, and compares both results there, on tune/.
"""

import argparse
import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import onnxruntime

from benchmarks import accuracy, timing
from benchmarks.local_fleet import local_fleet, run_seconds
from calibrant.spec import JobSpec
from calibrant.system.settings import Settings

STAGES = ("collect", "tune", "evaluate", "measure", "adapt")


def forward_seconds(workload):
    session = onnxruntime.InferenceSession(workload / "model.onnx", providers=["CUDAExecutionProvider"])
    shards = timing.load_shards(workload / "calib")
    session.run(None, shards[0])
    return timing.seconds(lambda: [session.run(None, shard) for shard in shards])


def cold_seconds(workload, device, out):
    command = [sys.executable, "-m", "calibrant", "run", workload / "model.onnx", "--out", out]
    command += ["--data", workload / "calib", "--eval-data", workload / "tune", "--min-sqnr-db", "0"]
    with tempfile.TemporaryDirectory() as home:
        added = {"CALIBRANT_HOME": home, "CALIBRANT_DEVICE": device, "CUPY_CACHE_DIR": f"{home}/cupy"}
        return timing.seconds(partial(accuracy.run, command, os.environ | added))


def job_on(workload, data):
    paths = {"model": workload / "model.onnx", "data": workload / data, "eval_data": workload / "tune"}
    return JobSpec(**{name: str(path) for name, path in paths.items()}, quality={"min_sqnr_db": 0})


def decibels(workload, out):
    shards = timing.load_shards(workload / "tune")
    outputs = (
        accuracy.first_outputs(path, shards) for path in (workload / "model.onnx", out / "model.int8.onnx")
    )
    return accuracy.quality(*outputs)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", type=lambda name: Path(name).absolute(), nargs="+")
    parser.add_argument("--cpu", action="store_true")
    args = parser.parse_args()
    timing.print_machine(Settings(device="cuda"))
    rows = []
    for workload in args.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            floor, cold = (
                forward_seconds(workload),
                cold_seconds(workload, "cuda", out := Path(scratch, "cuda")),
            )
            by_stage = json.loads((out / "manifest.json").read_text())["provenance"]["seconds"]
            rows.append(
                [workload.name, f"{floor:.2f}", f"{cold:.0f}", *(f"{by_stage[s]:.1f}" for s in STAGES)]
            )
            print(*rows[-1], flush=True)
            if args.cpu:
                cold_seconds(workload, "cpu", on_cpu := Path(scratch, "cpu"))
                print(
                    f"{decibels(workload, out)} dB on CUDA, {decibels(workload, on_cpu)} on the CPU",
                    flush=True,
                )
    settings = {"device": "cuda", "stage_package": "calibrant_workers.pipeline.stages"}
    with local_fleet(s3=False, **settings) as fleet:
        fleet.reconcile().start_workers(1)
        run_seconds(fleet, job_on(args.workloads[0], "tune"))
        for row, workload in zip(rows, args.workloads, strict=True):
            row.insert(3, f"{run_seconds(fleet, job_on(workload, 'calib')):.0f}")
            print(*row, flush=True)
    timing.print_table(["Model", "Forward", "Cold", "Warm", *STAGES], rows)


if __name__ == "__main__":
    main()
