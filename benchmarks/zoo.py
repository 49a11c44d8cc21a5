"""Every tool on every model of the zoo: the task's metric, dB, the share in INT8, kernels and seconds.

    python -m benchmarks.zoo FOLDER [NAME...] --peers PYTHON [--tool TOOL]... [--limit SECONDS]

FOLDER is what export_models.py wrote. No tool gets a tuning flag. The metric and the worst output's dB are
on test/, against the float model. Kernels are TensorRT-RTX's for sm86, at the shapes of the first test shard;
the other tools leave in FP32 what Calibrant puts in FP16. Seconds are the whole command's, with no build.
Calibrant's figures are of the graph that its engine is built from, then in brackets the standard graph's.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from benchmarks import accuracy, timing
from benchmarks.int8_share import int8_share
from benchmarks.scores import TASKS
from calibrant.system.settings import Settings

TOOLS = ("Calibrant", *accuracy.PEERS)
HEADER = ("Model", "Tool", "Metric", "Percent", "dB", "INT8, %", "Kernels", "Seconds", "Note")
STANDARD = "model.int8-fp16.onnx"


class CommandError(Exception):
    pass


class OverTimeError(CommandError):
    pass


class Workload:
    def __init__(self, folder):
        self.folder = folder
        self.metric, self.score = TASKS[(folder / "task.txt").read_text().strip()]
        self.shards = timing.load_shards(folder / "test")
        self.expected = accuracy.all_outputs(folder / "model.onnx", self.shards)

    def figures(self, graph):
        actual = accuracy.all_outputs(graph, self.shards)
        by_output = (zip(*outputs, strict=True) for outputs in (self.expected, actual))
        return {
            "Percent": f"{self.score(self.shards, self.expected, actual):.2f}",
            "dB": f"{min(map(accuracy.decibels, *by_output)):.1f}",
            "INT8, %": f"{int8_share(graph, self.shards[0]):.1f}",
        }


class Trial:
    """One tool on one workload. Its row keeps whatever was measured before a failure."""

    def __init__(self, workload, tool, scratch, limit):
        self.workload, self.tool, self.scratch, self.limit = workload, tool, scratch, limit
        self.row = {"Model": workload.folder.name, "Tool": tool, "Metric": workload.metric}

    def calibrant(self):
        out, built = self.scratch / "out", self.scratch / "built"
        command = accuracy.calibrant_command(self.workload.folder, out)
        try:
            self.timed([*command, "--runtime", "tensorrt-rtx"])
        except CommandError:
            manifest = accuracy.read_manifest(out) if (out / "manifest.json").exists() else None
            if not (manifest and manifest.error and manifest.error.code == "quality_gate"):
                raise
            self.row["Note"] = f"missed its gate, with {manifest.quality.sqnr_db:.1f} dB on tune/"
            return
        standard = self.workload.figures(out / STANDARD)
        self.row |= standard
        # Only a build shows which of the job's graphs the builder gets.
        shapes = [f"{name}:{'x'.join(map(str, x.shape))}" for name, x in self.workload.shards[0].items()]
        command = [
            sys.executable,
            "-m",
            "calibrant",
            "run",
            f"job://{accuracy.read_manifest(out).job}",
            "--out",
            built,
        ]
        command += ["--runtime", "tensorrt-rtx", "--target", "sm86", "--opt-shapes", ",".join(shapes)]
        self.build(command)
        details = accuracy.read_manifest(built).engines[0].details
        self.row["Kernels"] = "unknown" if details["kernels"] == "unknown" else details["kernels"]["total"]
        if details["graph"] != STANDARD:
            for column, own in self.workload.figures(built / details["graph"]).items():
                self.row[column] = own if own == standard[column] else f"{own} ({standard[column]})"

    def peer(self, python):
        folder, graph = self.workload.folder, self.scratch / "peer.onnx"
        self.timed(accuracy.peer_command(python, self.tool, folder, graph))
        self.row |= self.workload.figures(graph)
        command = [sys.executable, "-m", "benchmarks.count_kernels", graph, min(folder.glob("test/*.npz"))]
        self.row["Kernels"] = self.build(command).split()[-1]

    def timed(self, command):
        start = time.perf_counter()
        try:
            self.run(command)
        finally:
            self.row["Seconds"] = f"{time.perf_counter() - start:.0f}"

    def build(self, command):
        try:
            return self.run(command)
        except CommandError as error:
            self.row["Kernels"] = "no answer" if isinstance(error, OverTimeError) else "refused"
            raise CommandError(f"build {error}") from None

    def run(self, command):
        environment = accuracy.fresh_environment(self.scratch / "home")
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "errors": "replace"}
        with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as process:
            try:
                output, errors = process.communicate(timeout=self.limit)
            except subprocess.TimeoutExpired:
                raise OverTimeError(f"stopped at the limit of {self.limit:g} s") from None
            finally:
                with suppress(ProcessLookupError):  # Its children would take cores from the next tool.
                    os.killpg(process.pid, signal.SIGKILL)
        if process.returncode:
            last_line = (errors.strip() or output.strip()).rpartition("\n")[2]
            raise CommandError(f"failed: {last_line or f'exit status {process.returncode}'}")
        return output


def measure(workload, tool, args):
    with tempfile.TemporaryDirectory() as scratch:
        trial = Trial(workload, tool, Path(scratch), args.limit)
        try:
            trial.calibrant() if tool == "Calibrant" else trial.peer(args.peers)
        except CommandError as error:
            trial.row["Note"] = str(error)
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            trial.row["Note"] = f"its graph cannot be scored: {error}"
    return [trial.row.get(column, "") for column in HEADER]


def markdown(cells, width=None):
    # A builder's message has the cause in its middle, after the name of a node.
    texts = (re.sub(r'TensorRT-RTX \S+ cannot read the model: node ".*?" ', "", str(cell)) for cell in cells)
    cells = (" ".join(text.split())[:width].replace("|", r"\|") for text in texts)
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help="all by default")
    parser.add_argument("--peers", type=Path, help="the Python of an environment made from peers.txt")
    parser.add_argument("--tool", choices=TOOLS, action="append", help="only this one; may be repeated")
    parser.add_argument("--limit", type=float, default=600, help="seconds for each command (default: 600)")
    args = parser.parse_intermixed_args()
    present = sorted(path.parent.name for path in args.folder.glob("*/task.txt"))
    if not present or set(args.names) - set(present):
        parser.error(f"the workloads in {args.folder} are: {', '.join(present) or 'none'}")
    tools = args.tool or (TOOLS if args.peers else TOOLS[:1])
    if set(tools) & set(accuracy.PEERS) and not (args.peers and args.peers.is_file()):
        parser.error("the other tools need --peers, the path of their Python")
    timing.print_machine(Settings())
    rows = []
    for name in args.names or present:
        workload = Workload(args.folder / name)
        for tool in tools:
            rows.append(measure(workload, tool, args))
            print(markdown(rows[-1]), file=sys.stderr, flush=True)
    lines = [markdown(row, width=120) for row in (HEADER, ["---"] * len(HEADER), *rows)]
    print("", *lines, sep="\n")


if __name__ == "__main__":
    main()
