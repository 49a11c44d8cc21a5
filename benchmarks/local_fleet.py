"""What the fleet's benchmarks share: real servers on loopback, and jobs for a tiny model."""

import io
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from calibrant.spec import JobSpec
from calibrant.system.settings import Settings
from tests.support.failover import RedisPair
from tests.support.fleet import Fleet
from tests.support.models import conv_model, normal
from tests.support.servers import MinioServer, RedisServer


@contextmanager
def local_fleet(*, s3, replicated=False, **settings):
    """Yield a fleet with its servers in `redis` and `minio`, and the default lease unless one is given."""
    for name in [name for name in os.environ if name.startswith(("CALIBRANT_", "AWS_"))]:
        del os.environ[name]
    defaults = Settings().model_dump(include={"lease_seconds", "retry_seconds"})
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        redis = cleanup.enter_context((RedisPair if replicated else RedisServer)(folder / "redis"))
        minio = store_url = None
        if s3:
            minio = cleanup.enter_context(MinioServer(folder / "minio"))
            os.environ |= minio.environment
            store_url = f"s3://{minio.new_bucket()}"
        fleet = cleanup.enter_context(
            Fleet(folder, redis.url, store_url, allow_local_paths=not s3, **defaults | settings)
        )
        fleet.redis, fleet.minio = redis, minio
        yield fleet


def store_shards(fleet, count, samples=2):
    def write(number):
        content = io.BytesIO()
        np.savez(content, x=normal(samples, 16, 8, 8, seed=number))
        fleet.store.write(f"in/{count}/{number:05d}.npz", content.getvalue())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(count)))
    return f"{fleet.settings.store_url}/in/{count}/"


def fresh_job(fleet, data, seed, **spec):
    """A job on a model of its own, so that it can reuse no statistics."""
    fleet.store.write(f"in/model-{seed}.onnx", conv_model(seed).SerializeToString())
    model = f"{fleet.settings.store_url}/in/model-{seed}.onnx"
    return JobSpec(**{"model": model, "data": data, "method": "max", "name": f"model-{seed}"} | spec)


def run_seconds(fleet, spec):
    """Run a job, and return its time from submission to its end by the ledger's clock."""
    job = fleet.submit(spec)
    seen = 0
    while not ((events := fleet.ledger.events(job, seen, wait=2)) and events[-1].final):
        seen += len(events)
    ended = fleet.ledger.get(job)
    assert ended.state == "succeeded", ended.error
    return (ended.finished_at - ended.created_at).total_seconds()


def redis_usage(fleet):
    """Return Redis's CPU seconds, the scripts it has run, and its bytes in and out, so far."""
    with fleet.ledger.database.connection() as redis:
        info = redis.info("all")
    return np.array(
        [
            info["used_cpu_sys"] + info["used_cpu_user"],
            info["cmdstat_evalsha"]["calls"],
            info["total_net_input_bytes"] + info["total_net_output_bytes"],
        ]
    )
