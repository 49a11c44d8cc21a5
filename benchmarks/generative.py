"""Generative models: Calibrant's job, and other tools' INT4 at the same block size, on test data.

    python -m benchmarks.generative WORKLOAD... [--peers PYTHON] [--peer NAME]... [options for calibrant run]

A WORKLOAD has model/ as Optimum exports it, and calib, tune and test: each a .txt with a text on each line,
or a folder of WAV files with their transcripts in a .tsv of its name. What each tool makes is kept in
results/, and scored again without being made again.
"""

import argparse
import json
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import accuracy, timing
from benchmarks.greedy import Model, Reference
from calibrant.system.settings import MIB, Settings

PEERS = ("NNCF", "Model Optimizer", "ONNX Runtime")
HEADER = ("Model", "Tool", "KL divergence", "Word errors, %", "Seconds", "Engines")


def data(workload, split):
    return workload / split if (workload / split).is_dir() else workload / f"{split}.txt"


def timed(folder, commands):
    """The seconds that the commands took when they were run."""
    if not (note := folder / "seconds.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as home:
            run = partial(accuracy.run, environment=accuracy.fresh_environment(home))
            note.write_text(json.dumps(sum(timing.seconds(partial(run, each)) for each in commands(home))))
    return f"{json.loads(note.read_text()):.0f}"


def ours(workload, options):
    out = workload / "results" / re.sub(r"\W+", "-", " ".join(["calibrant", *options]))
    command = [sys.executable, "-m", "calibrant", "run", workload / "model", "--out", out, *options]
    command += ["--data", data(workload, "calib"), "--eval-data", data(workload, "tune")]
    seconds = timed(out, lambda _: [[*command, "--target", "rtx3080"]])
    manifest = accuracy.read_manifest(out)
    graphs = {each.part or "model": out / each.details["graph"] for each in manifest.engines}
    engines = (f"{each.precision} {manifest.file(each.path).size / MIB:.0f} MiB" for each in manifest.engines)
    return graphs, seconds, ", ".join(engines)


def peer(python, name, workload, reference):
    """It gets the calls that the float model makes. Without a step's graph, each step is a prompt."""
    out, script = workload / "results" / name, Path(__file__).with_name("int4_peers.py")
    graphs = {part: out / f"{part}.onnx" for part in reference.prompt_parts}

    def commands(scratch):
        for number, calls in enumerate(reference.calls(data(workload, "calib"))):
            for part, feeds in calls.items():
                Path(scratch, part).mkdir(exist_ok=True)
                np.savez(Path(scratch, part, f"{number:03d}.npz"), **feeds)
        return [
            [python, script, name, workload / "model" / path.name, Path(scratch, part), path]
            for part, path in graphs.items()
        ]

    return graphs, timed(out, commands), ""


def measure(workload, args, options):
    reference = Reference(workload / "model", data(workload, "test"))
    tools = {"Calibrant": partial(ours, workload, options)}
    for name in (args.peer or PEERS) if args.peers else ():
        tools[name] = partial(peer, args.peers, name, workload, reference)
    if reference.labels:
        yield [workload.name, "Float", "", f"{reference.word_errors(reference.model):.1f}", "", ""]
    for name, make in tools.items():
        graphs, seconds, engines = make()
        model = Model(graphs)
        errors = f"{reference.word_errors(model):.1f}" if model.has_encoder else ""
        yield [workload.name, name, f"{reference.divergence(model):.4f}", errors, seconds, engines]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", type=Path, nargs="+")
    parser.add_argument("--peers", type=Path, help="the Python of an environment made from peers.txt")
    parser.add_argument("--peer", choices=PEERS, action="append", help="only this one; may be repeated")
    (args, options), rows = parser.parse_known_args(), []
    timing.print_machine(Settings())
    for workload in args.workloads:
        for row in measure(workload, args, options):
            print(*row, sep="\t", file=sys.stderr, flush=True)
            rows.append(row)
    timing.print_table(HEADER, rows)


if __name__ == "__main__":
    main()
