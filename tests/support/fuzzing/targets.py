"""For each parser: how to make an input, and how to use it. A use returns, or raises one of our errors."""

import io
import json
import tempfile
import zlib
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from calibrant.errors import CalibrantError
from calibrant.sources.external_data import external_data_locations
from calibrant.sources.ranged_file import RangedFile
from calibrant.spec.data import DataOptions
from calibrant.spec.shapes import ShapeRange, profiles_from_flags
from calibrant_workers.exports.trt_cache import read_cache, write_cache
from calibrant_workers.shards.reader import ShardReader
from calibrant_workers.signature import TensorSpec
from calibrant_workers.stats.histogram import TensorStats
from calibrant_workers.stats.merging import merge_statistics
from calibrant_workers.stats.record import dump_statistics, load_statistics
from tests.support.fuzzing import shards
from tests.support.models import conv_model

_READER = ShardReader([TensorSpec(name="x", dtype="float32", shape=["N", "T"])], DataOptions(), traces=True)
_RECORD = dump_statistics({"a": TensorStats.of(np.arange(-9, 9)), "b": TensorStats.of(np.array([np.nan]))})
_MODEL = conv_model(w1=[1.0], w2=[1.0]).SerializeToString()


def _outcome(file, name):
    try:
        return [batch.arrays["x"].tobytes() for batch in _READER.read(file, name)]
    except CalibrantError as error:
        error.problem.model_dump_json()
        return error


def read_shard(name, content):
    """From a file and as a stream, which have to agree."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(content)
        local = _outcome(Path(file.name), name)
    with io.BufferedReader(RangedFile(lambda start, stop: content[start:stop], len(content))) as stream:
        remote = _outcome(stream, name)
    assert getattr(local, "code", local) == getattr(remote, "code", remote), (local, remote)
    if isinstance(local, CalibrantError):
        raise local


def cache(spoiler):
    text = write_cache({"x": 1.0, "a: b": 0.0, "é": 3e38}, "10.4.0").decode()
    return spoiler.spoilt(text.encode(spoiler.sometimes("utf-8", "utf-16", "utf-32")), 0.95)


def use_cache(content):
    ranges = read_cache(content, "cache")
    assert all(0 <= amax < np.inf for amax in ranges.values())
    json.dumps(ranges, ensure_ascii=False).encode()


def shapes(spoiler):
    return spoiler.spoilt(spoiler.choice([b"x:1x3x224,'a,b':1x8, c:0:scalar", b"1x3x8"]), 0.95)


def use_shapes(content):
    text = content.decode(errors="surrogateescape")  # As the arguments of a command are.
    try:
        ShapeRange.model_validate(text)
    except ValidationError:  # Which reading a spec puts into words.
        profiles_from_flags([text], [], [text])


def record(spoiler):
    body = zlib.decompress(_RECORD[12:])
    end = 4 + int.from_bytes(body[:4], "little")
    text = spoiler.spoilt(json.dumps(spoiler.spoilt_json(json.loads(body[4:end]))).encode(), 0.1)
    body = spoiler.spoilt(len(text).to_bytes(4, "little") + text + body[end:])
    return spoiler.spoilt(_RECORD[:12] + zlib.compress(body), 0.1)


def use_record(content):
    statistics = load_statistics(content)
    total = merge_statistics([statistics, statistics])
    assert all(stats.ordinary.peak >= 0 for stats in load_statistics(dump_statistics(total)).values())


def use_model(content):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(content)
        external_data_locations(Path(file.name))


TARGETS = {
    "npy": (shards.npy, partial(read_shard, "s.npy")),
    "npz": (shards.npz, partial(read_shard, "s.npz")),
    "safetensors": (shards.safetensors, partial(read_shard, "s.safetensors")),
    "polygraphy": (shards.polygraphy, partial(read_shard, "s.json")),
    "tar": (shards.tar, partial(read_shard, "s.tar")),
    "zip": (shards.zip_archive, partial(read_shard, "s.zip")),
    "cache": (cache, use_cache),
    "shapes": (shapes, use_shapes),
    "statistics": (record, use_record),
    "protobuf": (lambda spoiler: spoiler.spoilt(_MODEL, 0.95), use_model),
}
