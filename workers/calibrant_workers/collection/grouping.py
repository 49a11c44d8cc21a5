"""Dividing shards among tasks: few enough that their overhead is small, and enough to share the work out."""

import math

from calibrant.store.sources import SourceFile

_MOST_SHARDS = 128
# A task's share of the data, sized to take seconds, so that other jobs get their turn and a retry is cheap.
_CPU_BYTES = 128 * 2**20
_GPU_BYTES = 2 * 2**30
_LEAST_GPU_SHARDS = 32  # A GPU is kept busy by reading several at once.


def group_shards(shards: list[SourceFile], workers: int, on_gpu: bool) -> list[list[SourceFile]]:
    """Return groups of about equal size, the same number of them for each worker."""
    per_task = min(max(math.isqrt(len(shards)), _LEAST_GPU_SHARDS if on_gpu else 4), _MOST_SHARDS)
    size = sum(shard.size for shard in shards)
    needed = max(len(shards) / per_task, size / (_GPU_BYTES if on_gpu else _CPU_BYTES))
    workers = max(workers, 1)
    tasks = min(math.ceil(needed / workers) * workers, len(shards))
    largest_first = sorted(shards, key=lambda shard: -shard.size)
    return [largest_first[start::tasks] for start in range(tasks)]
