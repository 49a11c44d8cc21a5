"""Real jobs over HTTP through the faults in `benchmarks.havoc`, with gc running throughout.

The seed fixes which fault comes after how many jobs, though not what each process is doing then. The bucket
keeps every version of an object, so a manifest that was written twice would show.

python -m benchmarks.chaos [--jobs 1000] [--faults 200] [--seed 1]
"""

import argparse
import hashlib
import json
import os
import random
import secrets
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from standardwebhooks import Webhook

from benchmarks.havoc import WEIGHTS, Havoc
from benchmarks.local_fleet import fresh_job, local_fleet, store_shards
from calibrant import Client
from calibrant.errors import CalibrantError
from tests.support.proxy import FaultyProxy
from tests.support.servers import wait_for

SUBMITTERS, SHARDS, SAMPLES = 8, 4, 2
SECRET = f"whsec_{secrets.token_hex(16)}"
SETTINGS = {
    "stage_package": "calibrant_workers.pipeline.stages",
    "lease_seconds": 5,
    "webhook_hosts": ["127.0.0.1"],
    "webhook_secret": SECRET,
}


class Receiver(BaseHTTPRequestHandler):
    """Turns down one webhook in ten."""

    def do_POST(self):
        job = Webhook(SECRET).verify(self.rfile.read(int(self.headers["Content-Length"])), self.headers)[
            "data"
        ]
        if is_taken := self.server.chance.random() > 0.1:
            self.server.told[job["id"]] = job["state"]
        self.send_response_only(204 if is_taken else 500)
        self.end_headers()


def submit_and_wait(url, spec):
    """As a pipeline would: on any error, ask again with the same key. Return when each id was given."""
    acknowledged = {}
    with Client(url) as client:
        while True:
            with suppress(CalibrantError):
                job = client.submit(spec, idempotency_key=spec.name)
                acknowledged[job.id] = job.status().created_at.timestamp()
                while not job.status().ended:
                    time.sleep(0.5)
                return acknowledged
            time.sleep(0.5)


def collect_garbage(fleet, stopping):
    """Return how many runs ended with each status. They fail while Redis or the store is away."""
    statuses = Counter()
    while not stopping.wait(3):
        statuses[fleet.start("gc", "--statistics-days", 0, "--published-days", 1).wait()] += 1
    return dict(statuses)


def faults_of(fleet, job, writes, told):
    """Name what must never happen."""
    manifests = writes[f"jobs/{job.id}/manifest.json"]
    entries = sum(count for key, count in writes.items() if key.endswith(f"-{job.id}.json"))
    if max(manifests, entries, sum(event.final for event in fleet.ledger.events(job.id))) > 1:
        yield "doubled"
    if told.get(job.id) != job.state:
        yield "untold"
    if job.state != "succeeded":
        yield "wrongly failed"
    elif not manifests or entries < len(fleet.ledger.get(job.id).spec["targets"]):
        yield "lost"
    elif not is_whole(fleet, job, writes):
        yield "corrupt"


def is_whole(fleet, job, writes):
    manifest = json.loads(fleet.read(job.id, "manifest.json"))
    hashes = {f"jobs/{job.id}/{file['path']}": file["sha256"] for file in manifest["files"]}
    hashes[f"in/{job.name}.onnx"] = manifest["provenance"]["model"]["sha256"]
    return (
        (manifest["job"], manifest["name"], manifest["state"]) == (job.id, job.name, job.state)
        and all(
            writes[key] and hashlib.sha256(fleet.store.read(key)).hexdigest() == hashes[key] for key in hashes
        )
        and json.loads(fleet.read(job.id, "ranges.json"))["tensors"]["x"]["count"]
        == SHARDS * SAMPLES * 16 * 8 * 8
    )


def audit(fleet, bucket, acknowledged, lossy_spells, told):
    pages = fleet.minio.client().get_paginator("list_object_versions")
    writes = Counter(
        version["Key"]
        for prefix in ("in/", "jobs/", "models/")
        for page in pages.paginate(Bucket=bucket, Prefix=prefix)
        for version in page.get("Versions", [])
    )
    with Client(fleet.url) as client:
        kept = {job.id: job for job in client.jobs()}
    forgotten = [moment for job, moment in acknowledged.items() if job not in kept]
    print(f"Redis kept {len(kept)} jobs, and forgot {len(forgotten)} that it had acknowledged")
    print("attempts repeated:", dict(Counter(code for job in kept for code in fleet.retries(job))))
    faults = Counter(dict.fromkeys(["lost", "doubled", "corrupt", "wrongly failed", "untold"], 0))
    faults["lost"] += sum(
        not any(start <= moment <= end for start, end in lossy_spells) for moment in forgotten
    )
    faults["doubled"] += len(kept) - len({job.name for job in kept.values()})
    for job in kept.values():
        if found := list(faults_of(fleet, job, writes, told)):
            print(job.id, found, job.error, fleet.retries(job.id))
            faults.update(found)
    return faults


def plan_faults(args, kinds):
    """Every kind comes once before any comes twice."""
    chance = random.Random(args.seed)
    drawn = chance.sample(kinds, len(kinds)) + chance.choices(kinds, map(WEIGHTS.get, kinds), k=args.faults)
    last = max(1, args.jobs - SUBMITTERS)
    return sorted((chance.randrange(last), chance.random(), kind) for kind in drawn[: args.faults])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"jobs": 1000, "faults": 200, "workers": 3, "seed": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    with local_fleet(s3=True, replicated=True, **SETTINGS) as fleet, ExitStack() as cleanup:
        bucket = fleet.settings.store_url.removeprefix("s3://")
        fleet.minio.client().put_bucket_versioning(
            Bucket=bucket, VersioningConfiguration={"Status": "Enabled"}
        )
        receiver = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Receiver))
        receiver.told, receiver.chance = {}, random.Random(args.seed)
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        data, hook = store_shards(fleet, SHARDS, SAMPLES), f"http://127.0.0.1:{receiver.server_port}/"
        specs = [
            fresh_job(fleet, data, n, method="auto", targets=["t4"] * (n % 10 == 0), webhook=hook)
            for n in range(args.jobs)
        ]

        proxy = cleanup.enter_context(FaultyProxy(fleet.minio.port))
        os.environ["AWS_ENDPOINT_URL"] = proxy.endpoint
        havoc, started = Havoc(fleet, fleet.redis, proxy, args.seed, args.workers), time.perf_counter()
        fleet.url, stopping = havoc.server.url, threading.Event()
        plan = plan_faults(args, [kind for kind in WEIGHTS if kind != "fill_disk" or havoc.can_fill_disks])
        pool = ThreadPoolExecutor(SUBMITTERS + 1)
        collector = pool.submit(collect_garbage, fleet, stopping)
        pending = [pool.submit(submit_and_wait, fleet.url, spec) for spec in specs]
        for after, pause, kind in plan:
            wait_for(lambda: sum(each.done() for each in pending) >= after, 600)  # noqa: B023
            time.sleep(pause)
            print(f"{time.perf_counter() - started:6.1f} s, {after} jobs done: {kind}", flush=True)
            getattr(havoc, kind)()
        acknowledged = {job: moment for each in pending for job, moment in each.result().items()}
        havoc.subside()
        wait_for(lambda: not fleet.ledger.active_jobs(), 600)
        with fleet.ledger.database.connection() as redis:
            wait_for(lambda: not redis.zcard("calibrant:due:webhooks"), 600)
        stopping.set()
        kinds = dict(Counter(kind for *_, kind in plan))
        print(f"\n{args.jobs} jobs in {time.perf_counter() - started:.0f} s through {kinds}")
        print("runs of gc, by exit status:", collector.result())
        os.environ["AWS_ENDPOINT_URL"] = fleet.minio.endpoint
        faults = audit(fleet, bucket, acknowledged, havoc.lossy_spells, receiver.told)
    print(", ".join(f"{count} {fault}" for fault, count in faults.items()))
    return int(any(faults.values()))


if __name__ == "__main__":
    sys.exit(main())
