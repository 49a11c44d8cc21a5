import numpy as np
import pytest

from calibrant.spec.data import DataOptions
from calibrant_workers.shards.reader import ShardReader
from calibrant_workers.signature import TensorSpec


class Reading:
    """A shard read to its end. Inputs are given as name=(dtype, shape) or name=(dtype, shape, is_shape)."""

    def __init__(self, path, options=None, **inputs):
        specs = [
            TensorSpec(name=name, dtype=dtype, shape=shape, is_shape=any(flags))
            for name, (dtype, shape, *flags) in inputs.items()
        ]
        self.stream = ShardReader(specs, DataOptions(**options or {}), traces=True).read(path, path.name)
        self.batches = list(self.stream)
        self.sizes = [batch.samples for batch in self.batches]

    def __getitem__(self, name):
        return np.concatenate([batch.arrays[name][: batch.samples] for batch in self.batches])

    @property
    def labels(self):
        return [
            each.item() for batch in self.batches for one in batch.origins for each in one.labels.values()
        ]


@pytest.fixture
def read():
    return Reading


@pytest.fixture
def shard(tmp_path):
    def save(*unnamed, **arrays):
        np.savez(tmp_path / "s.npz", *unnamed, **arrays)
        return tmp_path / "s.npz"

    return save
