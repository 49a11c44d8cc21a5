"""How fast shards become batches, against a plain read of the same bytes and against numpy.load.

python benchmarks/read_shards.py [--shards 8] [--samples 128]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from calibrant.spec.data import DataOptions
from calibrant_workers.shards.reader import ShardReader
from calibrant_workers.signature import TensorSpec

SAMPLE = (3, 224, 224)
BATCH = 32
REPEATS = 5


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shards", type=int, default=8)
    parser.add_argument("--samples", type=int, default=128, help="in each shard")
    args = parser.parse_args()
    pictures = np.random.default_rng(0).standard_normal((args.samples, *SAMPLE), np.float32)
    inputs = [TensorSpec(name="x", dtype="float32", shape=["N", *SAMPLE])]
    reader = ShardReader(inputs, DataOptions(batch_size=BATCH))
    buffer = np.empty((BATCH, *SAMPLE), np.float32)

    def plain_read(path):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass

    def numpy_load(path):
        with np.load(path) as arrays:
            arrays["x"]

    def checked_batches(path):
        for _ in reader.read(path, path.name, allocate=lambda shape, dtype: buffer[: shape[0]]):
            pass

    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.npz") for number in range(args.shards)]
        for path in paths:
            np.savez(path, x=pictures)
        seconds = {read: [] for read in (plain_read, numpy_load, checked_batches)}
        for _ in range(REPEATS):
            for read, times in seconds.items():
                start = time.perf_counter()
                for path in paths:
                    read(path)
                times.append(time.perf_counter() - start)
    for read, times in seconds.items():
        rate, ratio = args.shards * pictures.nbytes / min(times) / 1e9, min(times) / min(seconds[plain_read])
        print(f"{read.__name__:<16}{rate:6.2f} GB/s on one thread{ratio:7.2f} x the plain read's time")


if __name__ == "__main__":
    main()
