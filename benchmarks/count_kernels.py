"""Print how many kernels TensorRT-RTX makes of a graph for sm86, at the shapes of one shard.

    python -m benchmarks.count_kernels MODEL SHARD

It is a command so that a builder which crashes or hangs on another tool's graph takes nothing else with it.
"""

import sys
from pathlib import Path

import numpy as np

from calibrant.errors import CalibrantError
from calibrant.spec.build import BuilderOptions
from calibrant.spec.shapes import ShapeRange
from calibrant_workers.engines.builder import build_engine
from calibrant_workers.engines.library import Library


def main():
    model, shard = map(Path, sys.argv[1:])
    profile = {name: ShapeRange.model_validate(array.shape) for name, array in np.load(shard).items()}
    try:
        built = build_engine(Library("tensorrt-rtx"), model, 86, [profile], BuilderOptions())
    except CalibrantError as error:
        sys.exit(str(error))
    print(len(built.logged) if built.logged else "unknown")


if __name__ == "__main__":
    main()
