"""`rebuild --all --add-target l4` over many models, while deployers of the old GPUs keep downloading.

    python -m benchmarks.rebuild [--models 50]

A real server, worker and TensorRT-RTX, with a tiny model. The first command is killed after its third job.
"""

import argparse
import hashlib
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, product, takewhile
from pathlib import Path

import httpx

from calibrant import Client
from tests.support.fleet import Fleet, calibrant_command
from tests.support.models import conv_model, write_conv_shards, write_model
from tests.support.servers import RedisServer, wait_for

OLD_GPUS = ["t4", "rtx3080"]
REAL = {"stage_package": "calibrant_workers.pipeline.stages", "lease_seconds": 30}


def publish(client, folder, names):
    """One job's engines under every name. Return each GPU's hash."""
    model, data = write_model(conv_model(), folder / "model.onnx"), write_conv_shards(folder / "calib")
    first = client.run(model, name="first", data=str(data), method="max", targets=OLD_GPUS)
    kept = {"model": f"job://{first.job}", "keep_engines": [each.path for each in first.engines]}
    for name, job in zip(names, client.submit_many(kept | {"name": name} for name in names), strict=True):
        client.promote(name, job.wait().id)
    return {each.gpu: first.file(each.path).sha256 for each in first.engines}


def download_until(done, url, names, hashes):
    """Return how many downloads there were, and how many of them did not give the old engine."""
    downloads = faults = 0
    with httpx.Client(base_url=url, trust_env=False) as http:
        for name, gpu in takewhile(lambda _: not done(), cycle(product(names, hashes))):
            content = http.get(
                f"/v1/models/{name}/engine", params={"gpu": gpu, "alias": "production"}
            ).content
            downloads, faults = downloads + 1, faults + (hashlib.sha256(content).hexdigest() != hashes[gpu])
            time.sleep(0.02)
    return downloads, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", type=int, default=50)
    names = [f"model-{number}" for number in range(parser.parse_args().models)]
    command = calibrant_command("rebuild", "--all", "--add-target", "l4", "--promote", "--wait", "--yes")
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer(Path(folder, "redis")) as redis,
        Fleet(Path(folder), redis.url, **REAL) as fleet,
        Client(url := fleet.start_server().url) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        fleet.start_workers()
        hashes = publish(client, Path(folder), names)
        before, started, seconds = len([*client.jobs()]), time.monotonic(), None
        polling = pool.submit(download_until, lambda: seconds, url, names, hashes)
        quiet = {"env": os.environ | {"CALIBRANT_URL": url}, "stdout": subprocess.DEVNULL}
        try:
            with subprocess.Popen(command, stderr=subprocess.DEVNULL, **quiet) as interrupted:
                wait_for(lambda: fleet.ledger.counters().jobs_submitted >= before + min(3, len(names)))
                interrupted.kill()
            early = len([*client.jobs()]) - before
            status = subprocess.run(command, **quiet).returncode
        finally:
            seconds = time.monotonic() - started
        downloads, faults = polling.result()
        served = sum(bool(client.find_engine(f"{name}@production", "l4")) for name in names)
        print(f"{len([*client.jobs()]) - before} jobs, {early} of them before the kill; exit status {status}")
        print(f"{served} of {len(names)} aliases serve an L4 after {seconds:.0f} s")
        print(f"{faults} of {downloads} downloads for {' and '.join(OLD_GPUS)} did not give the old engine")


if __name__ == "__main__":
    main()
