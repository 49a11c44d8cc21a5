"""`calibrant demo`: a real model, from its download to engines for two GPUs."""

import argparse
import tempfile
from pathlib import Path

from calibrant.cli.extras import load
from calibrant.cli.run import run_spec
from calibrant.cli.terminal import say
from calibrant.spec import JobSpec


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, default=Path("demo-output"), metavar="DIR", help="where to put the results"
    )


def run(args: argparse.Namespace) -> int:
    demo = load("calibrant_workers.demo")
    say(f"Calibrating {demo.REPOSITORY} on sentences from Python's manual, for a T4 and an RTX 3080.")
    with tempfile.TemporaryDirectory(prefix="calibrant-demo-") as scratch:
        folder = Path(scratch)
        demo.prepare(folder)
        spec = JobSpec.model_validate(
            {
                "name": "minilm",
                "model": str(folder / "model.onnx"),
                "data": str(folder / "calib"),
                "eval_data": str(folder / "holdout"),
                "targets": ["t4", "rtx3080"],
            }
        )
        return run_spec(spec, args.out, workers=2, as_json=args.json)
