"""What the speed benchmarks share: workloads, clocks and tables."""

import os
import platform
import statistics
import time
from importlib.metadata import version
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from calibrant_workers.inference.providers import describe_provider
from calibrant_workers.resources import thread_count


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def median_seconds(variants, repeats):
    """Time each variant in turn, again and again, so that a change in the machine's load reaches them all."""
    rounds = [{name: seconds(work) for name, work in variants.items()} for _ in range(repeats)]
    return {name: statistics.median(each[name] for each in rounds) for name in variants}


def load_shards(folder):
    return [dict(np.load(path)) for path in sorted(Path(folder).glob("*.npz"))]


def write_repeated(shards, folder, samples, shard_size):
    """Write `samples` samples as shards of `shard_size`, going round the given ones as often as it takes."""
    rows = cycle(
        [{name: shard[name][row] for name in shard} for shard in shards for row in range(_length(shard))]
    )
    folder.mkdir(parents=True)
    for start in range(0, samples, shard_size):
        chosen = list(islice(rows, min(shard_size, samples - start)))
        np.savez(
            folder / f"{start:07d}.npz",
            **{name: np.stack([row[name] for row in chosen]) for name in chosen[0]},
        )
    os.sync()  # Or writing them back would compete with what is measured.
    return folder


def batches_of(shards, size):
    return [
        {name: array[start : start + size] for name, array in shard.items()}
        for shard in shards
        for start in range(0, _length(shard), size)
    ]


def print_machine(settings):
    provider = describe_provider(settings)
    print(
        f"{provider['device']}, {thread_count(settings)} cores, Python {platform.python_version()}, "
        f"ONNX Runtime {provider['onnxruntime']}, NumPy {version('numpy')}"
    )


def print_table(header, rows):
    lines = [header, *rows]
    widths = [max(len(str(line[column])) for line in lines) for column in range(len(header))]
    for line in lines:
        print("  ".join(str(cell).ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def _length(shard):
    return len(next(iter(shard.values())))
