"""Latency of the status and list calls with many stored jobs, over HTTP to a real `calibrant serve`.

    python -m benchmarks.api_latency [--jobs 10000] [--requests 500]

The jobs go through the real ledger, stage by stage, with no model behind them.
"""

import argparse
import random
import statistics
import tempfile
from pathlib import Path

import httpx

from benchmarks.timing import print_table, seconds
from calibrant.jobs.leases import Leases, new_ticket
from calibrant.jobs.steps import CONTROL_QUEUE, Ending, Outcome, Step
from calibrant.record import Problem
from calibrant.spec import JobSpec
from tests.support.fleet import Fleet
from tests.support.servers import RedisServer

STAGES = ["collect", "merge", "sample", "quantize", "build", "assemble", "publish"]
UNFINISHED = 200
TOKEN = "benchmark"
LIMIT_MS = 50


def store_jobs(fleet, count):
    leases, ids = Leases(fleet.settings, fleet.ledger.database), []
    for number in range(count):
        labels = {"team": f"team{number % 7}", "run": str(number), "branch": "main"}
        spec = JobSpec(
            name=f"net{number % 100}", model="store://net.onnx", targets=["t4", "l4"], labels=labels
        )
        ids.append(fleet.submit(spec))
        if number >= count - UNFINISHED:
            continue
        failure = Problem(code="gate", message="below the gate") if number % 20 == 0 else None
        outcomes = [Outcome(then=Step(stage=stage, queue=CONTROL_QUEUE)) for stage in STAGES]
        outcomes.append(Outcome(ending=Ending(state="failed" if failure else "succeeded", error=failure)))
        for outcome in outcomes:
            leases.finish(leases.claim("benchmark", [CONTROL_QUEUE], new_ticket()), outcome)
    return ids


def calls(http, ids):
    pick = random.Random(0)
    cursors = [None]
    while cursor := http.get("/v1/jobs", params={"cursor": cursors[-1], "limit": 500}).json()["next_cursor"]:
        cursors.append(cursor)
    return {
        "/healthz, the floor": lambda: "/healthz",
        "status of a job": lambda: f"/v1/jobs/{pick.choice(ids)}",
        "list, first page of 50": lambda: "/v1/jobs",
        "list, a later page": lambda: f"/v1/jobs?cursor={pick.choice(cursors) or ''}",
        "list by name": lambda: f"/v1/jobs?name=net{pick.randrange(100)}",
        "list by state": lambda: f"/v1/jobs?state={pick.choice(['succeeded', 'failed', 'queued'])}",
        "list by label": lambda: f"/v1/jobs?label=team=team{pick.randrange(7)}",
        "list by label and state": lambda: f"/v1/jobs?label=team=team{pick.randrange(7)}&state=failed",
        "search that finds nothing": lambda: "/v1/jobs?search=absent",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--requests", type=int, default=500, help="of each kind")
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer(Path(folder, "redis")) as redis,
        Fleet(Path(folder), redis.url, token=TOKEN) as fleet,
    ):
        ids = store_jobs(fleet, args.jobs)
        headers = {"Authorization": f"Bearer {TOKEN}"}
        with httpx.Client(base_url=fleet.start_server().url, headers=headers, trust_env=False) as http:
            paths = calls(http, ids)
            times = {name: [] for name in paths}
            for _ in range(args.requests):
                for name, path in paths.items():
                    times[name].append(1000 * seconds(lambda path=path: http.get(path()).raise_for_status()))
    rows = []
    for name, taken in times.items():
        cuts = statistics.quantiles(taken, n=100, method="inclusive")
        rows.append([name, f"{cuts[49]:.1f}", f"{cuts[98]:.1f}", "yes" if cuts[98] < LIMIT_MS else "NO"])
    print(f"{args.jobs:,} stored jobs, {args.requests:,} requests of each kind, one at a time")
    print_table(["call", "median ms", "99th percentile ms", f"under {LIMIT_MS} ms"], rows)


if __name__ == "__main__":
    main()
