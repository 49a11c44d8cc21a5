"""The manifest's task metric beside one that is computed here, from the published graph.

    python -m benchmarks.task_metrics WORKLOAD ctc|detr [--limit max_drop=0.1] [options for calibrant run]

The float model's answers are the truth. The job evaluates on tune/, and both tune/ and test/ are scored here.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

from benchmarks import accuracy, scores, timing

METRICS = {"ctc": ("ctc", scores.ctc), "detr": ("detection,format=detr", scores.detr)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload", type=Path)
    parser.add_argument("kind", choices=METRICS)
    parser.add_argument("--limit")
    args, options = parser.parse_known_args()
    (flag, score), model = METRICS[args.kind], args.workload / "model.onnx"
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        command = [*accuracy.calibrant_command(args.workload, out), *options]
        command += ["--metric", ",".join(filter(None, (flag, args.limit)))]
        subprocess.run(command, env=accuracy.fresh_environment(f"{scratch}/home"), check=False)
        manifest = accuracy.read_manifest(out)
        (result,) = manifest.quality.metrics
        rows = [[f"the manifest ({manifest.state})", manifest.quality.samples, f"{result.value:.3f}"]]
        splits = [name for name in ("tune", "test") if (args.workload / name).is_dir()]
        for split in splits if manifest.state == "succeeded" else ():
            shards = timing.load_shards(args.workload / split)
            graphs = model, out / "model.int8-fp16.onnx"
            outputs = [accuracy.all_outputs(graph, shards) for graph in graphs]
            rows.append(
                [f"{split}/", sum(len(each[0]) for each in outputs[0]), f"{score(shards, *outputs):.3f}"]
            )
    timing.print_table(["", "Samples", "Percent"], rows)


if __name__ == "__main__":
    main()
