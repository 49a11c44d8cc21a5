import functools
import time
from importlib import import_module

from calibrant_workers.pipeline.stages import collect
from tests.support.stages import gated

split, join = collect.split, collect.join


@functools.wraps(collect.run)
def run(task, state, order):
    started = time.monotonic()
    result = gated("collect", collect.run)(task, state=state, order=order)
    if seconds := task.spec.labels.get("seconds_per_shard"):  # Stands in for a large model's forward passes.
        # Whichever worker ends last runs the later stages, so every one of them has to be warm.
        for stage in ("plan", "merge", "sample", "quantize", "gate", "build", "assemble", "publish"):
            import_module(f"calibrant_workers.pipeline.stages.{stage}")
        shards = task.load(order.shards, collect.ShardList).shards
        time.sleep(max(0, started + float(seconds) * len(shards) - time.monotonic()))
    return result
