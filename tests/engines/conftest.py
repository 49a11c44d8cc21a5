from functools import partial

import pytest

from tests.support.classic.machines import equip
from tests.support.models import conv_model, write_conv_shards


@pytest.fixture
def worker(monkeypatch):
    """Returns a function that gives this process a GPU and a TensorRT."""
    return partial(equip, monkeypatch)


@pytest.fixture
def job(tmp_path):
    data = write_conv_shards(tmp_path / "data", shards=1, samples=7)
    return {"model": conv_model(), "data": data, "method": "max", "runtime": "tensorrt", "targets": ["t4"]}
