"""INT8 accuracy on data that no tool saw, and the whole command's time, beside other tools.

    python -m benchmarks.accuracy WORKLOAD... --peers PYTHON [--against COMMIT] [options for calibrant run]

A WORKLOAD holds model.onnx and the .npz shards calib/, tune/ and test/. Every tool calibrates on calib/,
Calibrant chooses on tune/, and each result is run on test/, unfused and with FP16 rounded, and compared with
the float model here, by code that shares nothing with Calibrant's own measurement.
"""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from benchmarks import timing
from calibrant.manifest import Manifest
from calibrant.system.settings import Settings

PEERS = ("NNCF", "Model Optimizer", "ONNX Runtime")
FLOAT16 = onnx.TensorProto.FLOAT16
PEER_SCRIPT = Path(__file__).with_name("accuracy_peers.py")


def open_rounding(path):
    """ONNX Runtime computes FP16 in FP32, and rounds only what a node such as Reshape has to store."""
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    halves = {each.name for each in model.graph.value_info if each.type.tensor_type.elem_type == FLOAT16}
    nodes, make = [], onnx.helper.make_node
    for node in model.graph.node:
        nodes.append(node)
        for name in halves.intersection(node.output) if node.op_type != "DequantizeLinear" else ():
            node.output[list(node.output).index(name)] = wide = f"{name} unrounded"
            nodes += [
                make("Shape", [wide], [f"{name} shape"]),
                make("Flatten", [wide], [f"{name} flat"], axis=0),
            ]
            nodes.append(make("Reshape", [f"{name} flat", f"{name} shape"], [name], allowzero=1))
    graph = model.graph
    graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def all_outputs(model, shards):
    return list(map(partial(open_rounding(model).run, None), shards))


def first_outputs(model, shards):
    return [outputs[0] for outputs in all_outputs(model, shards)]


def decibels(expected, actual):
    signal = sum(np.square(each, dtype=np.float64).sum() for each in expected)
    noise = sum(np.square(a - b, dtype=np.float64).sum() for a, b in zip(expected, actual, strict=True))
    return 10 * np.log10(signal / noise) if noise else np.inf


def quality(expected, actual):
    pairs = zip(expected, actual, strict=True)
    agreement = np.concatenate([a.argmax(-1).ravel() == b.argmax(-1).ravel() for a, b in pairs]).mean()
    return f"{decibels(expected, actual):.1f}", f"{100 * agreement:.1f}" if expected[0].ndim == 2 else ""


def quantized_nodes(model):
    """Layers with weights, products of two activations, and Adds of two activations: quantized, of all."""
    graph = onnx.load(model).graph
    fixed = {tensor.name for tensor in graph.initializer} | {""}
    restored = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    present, quantized = Counter(), Counter()
    for node in graph.node:
        if fixed.issuperset(node.input):
            fixed.update(node.output)
        elif node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
            kind = "weighted" if node.input[1] in fixed else "attention"
            present[kind] += 1
            quantized[kind] += restored.issuperset(node.input[:2])
        elif node.op_type == "Add" and fixed.isdisjoint(node.input):
            quantized["adds"] += not restored.isdisjoint(node.input)
    return *(f"{quantized[kind]} of {present[kind]}" for kind in ("weighted", "attention")), quantized["adds"]


def calibrant_command(workload, out):
    command = [sys.executable, "-m", "calibrant", "run", workload / "model.onnx", "--out", out]
    return [*command, "--data", workload / "calib", "--eval-data", workload / "tune"]


def read_manifest(folder):
    return Manifest.model_validate_json((folder / "manifest.json").read_bytes())


def peer_command(python, name, workload, result):
    return [python, PEER_SCRIPT, name, workload / "model.onnx", workload / "calib", result]


def fresh_environment(home):
    """With a home of its own, so that no job reuses another's statistics."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("CALIBRANT_")}
    return kept | {"CALIBRANT_HOME": str(home)}


def commands(workload, scratch, args, options):
    """For each tool, its command, the model that it writes, and what it adds to the environment."""
    ours = calibrant_command(workload, scratch / "out")
    built = scratch / "out" / "model.int8-fp16.onnx"
    yield "Calibrant", ours + options, built, {}
    if args.against:
        source = subprocess.run(["git", "archive", args.against], capture_output=True, check=True).stdout
        subprocess.run(["tar", "-xC", scratch], input=source, check=True)
        folders = [scratch / name for name in ("service", "workers", "api")]
        for folder in folders:
            compileall.compile_dir(folder, quiet=1)
        yield f"Calibrant at {args.against}", ours, built, {"PYTHONPATH": ":".join(map(str, folders))}
    for name in (args.peer or PEERS) if args.peers else ():
        result = scratch / "peer.onnx"
        yield name, peer_command(args.peers, name, workload, result), result, {}


def measure(workload, args, options):
    shards = timing.load_shards(workload / "test")
    expected = first_outputs(workload / "model.onnx", shards)
    with tempfile.TemporaryDirectory() as scratch:
        for tool, command, result, added in commands(workload, Path(scratch), args, options):
            with tempfile.TemporaryDirectory() as home:
                seconds = timing.seconds(partial(run, command, fresh_environment(home) | added))
            figures = quality(expected, first_outputs(result, shards))
            print(workload.name, tool, *figures, f"{seconds:.1f} s", file=sys.stderr)
            yield [workload.name, tool, *figures, *quantized_nodes(result), f"{seconds:.0f}"]


def run(command, environment):
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if finished.returncode:
        sys.exit(finished.stdout + finished.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", type=Path, nargs="+")
    parser.add_argument("--peers", type=Path, help="the Python of an environment made from peers.txt")
    parser.add_argument("--peer", choices=PEERS, action="append", help="only this one; may be repeated")
    parser.add_argument("--against", metavar="COMMIT", help="also run Calibrant as it was then")
    args, options = parser.parse_known_args()
    timing.print_machine(Settings())
    rows = [row for workload in args.workloads for row in measure(workload, args, options)]
    header = ["Model", "Tool", "dB", "Agreement", "Weighted layers", "Attention products", "Adds", "Seconds"]
    timing.print_table(header, rows)


if __name__ == "__main__":
    main()
