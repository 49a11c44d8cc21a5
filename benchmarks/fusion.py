"""What TensorRT-RTX compiles of a default job's graphs, and where classic TensorRT's graph has its pairs.

    python -m benchmarks.fusion WORKLOAD --shapes INPUT:32x128 [--peers PYTHON]

With --peers the job is for classic TensorRT, and its pairs are set beside Model Optimizer's.
"""

import argparse
import os
import tempfile
from collections import Counter
from pathlib import Path

import onnx

from benchmarks import accuracy, timing
from calibrant.spec.build import BuilderOptions
from calibrant.spec.shapes import ShapeRange
from calibrant_workers.engines.builder import build_engine
from calibrant_workers.engines.kernels import summary
from calibrant_workers.engines.library import Library


def run_job(workload, scratch, *options):
    command = [*accuracy.calibrant_command(workload, scratch / "out"), *options]
    accuracy.run(command, accuracy.fresh_environment(scratch / "home"))
    return accuracy.read_manifest(scratch / "out")


def kernel_rows(workload, scratch, shapes):
    targets = "targets=[rtx3080, t4, {gpu: rtx3080, precision: fp16}, {gpu: t4, precision: fp16}]"
    fixed = [word for bound in ("min", "opt", "max") for word in (f"--{bound}-shapes", shapes)]
    manifest = run_job(workload, scratch, "--runtime", "tensorrt-rtx", "--set", targets, *fixed)
    shards = timing.load_shards(workload / "test")
    expected = accuracy.first_outputs(workload / "model.onnx", shards)
    scores = {}
    for engine in sorted(manifest.engines, key=lambda each: each.target, reverse=True):
        details = engine.details
        graphs = {details["graph"]: (details["kernels"], details["speedup"]["value"])}
        if engine.precision == "int8":
            profiles = [{name: ShapeRange(**each) for name, each in details["profiles"][0].items()}]
            standard, capability = scratch / "out/model.int8-fp16.onnx", int(engine.target[2:])
            built = build_engine(Library("tensorrt-rtx"), standard, capability, profiles, BuilderOptions())
            graphs.setdefault(standard.name, (summary(built.logged), ""))
        for name, (kernels, speedup) in graphs.items():
            if name not in scores:
                scores[name] = accuracy.quality(
                    expected, accuracy.first_outputs(scratch / "out" / name, shards)
                )
            counts = (kernels[key] for key in ("products", "attention", "total", "mib_moved"))
            yield [engine.target, name, *map(str, counts), speedup, scores[name][0]]


def pair_rows(workload, scratch, peers):
    manifest = run_job(workload, scratch, "--runtime", "tensorrt")
    own = (
        manifest.provenance.get("forms", {})
        .get("int8", {})
        .get("tensorrt", {"graph": "model.int8-fp16.onnx"})
    )
    accuracy.run(accuracy.peer_command(peers, "Model Optimizer", workload, scratch / "peer.onnx"), os.environ)
    for tool, path in (
        ("Calibrant", scratch / "out" / own["graph"]),
        ("Model Optimizer", scratch / "peer.onnx"),
    ):
        graph = onnx.load(path).graph
        restored = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
        readers = Counter(node.op_type for node in graph.node if restored.intersection(node.input))
        yield [tool, ", ".join(f"{count} {op}" for op, count in readers.most_common() if op != "Shape")]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload", type=Path)
    parser.add_argument("--shapes", help="as for --opt-shapes")
    parser.add_argument("--peers", type=Path, help="the Python of an environment made from peers.txt")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.peers:
            timing.print_table(
                ["Tool", "Nodes that read a pair"], list(pair_rows(args.workload, Path(scratch), args.peers))
            )
        else:
            header = ["GPU", "Graph", "Products", "Attention", "Kernels", "MiB", "Speed-up, estimated", "dB"]
            timing.print_table(header, list(kernel_rows(args.workload, Path(scratch), args.shapes)))


if __name__ == "__main__":
    main()
