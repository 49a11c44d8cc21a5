"""What a task costs Redis and S3, and from that an estimate for 1,000 GPUs.

python -m benchmarks.task_cost
"""

import time
from collections import Counter

from benchmarks.local_fleet import fresh_job, local_fleet, redis_usage, run_seconds, store_shards
from benchmarks.timing import print_machine, print_table
from tests.support.desk import Desk, worker_record
from tests.support.fleet import scripted
from tests.support.proxy import FaultyProxy

TASKS, CALLS, SHARDS = 2000, 5000, 512
GPUS = 1000


def redis_costs():
    """Return Redis's CPU seconds, scripts and bytes for a whole task, a heartbeat and an announcement."""
    with local_fleet(s3=False) as fleet:
        desk, record = (
            Desk(fleet.ledger),
            worker_record(queues=["control", "calibrate", "build.tensorrt.sm75"]),
        )
        job = desk.submit()
        lease, costs = desk.take(), {}
        for name, call in {
            "heartbeat": lambda: desk.heartbeat(lease),
            "announcement": lambda: desk.announce(record),
        }.items():
            before = redis_usage(fleet)
            for _ in range(CALLS):
                call()
            costs[name] = (redis_usage(fleet) - before) / CALLS
        desk.leave(record)
        fleet.ledger.cancel(job)

        print_machine(fleet.settings)
        fleet.start_workers()
        run_seconds(fleet, scripted())
        before, started = redis_usage(fleet), time.perf_counter()
        run_seconds(fleet, scripted(tasks=TASKS))
        costs["task"] = (redis_usage(fleet) - before) / TASKS
        print(f"an empty task takes one worker {(time.perf_counter() - started) / TASKS * 1000:.1f} ms")
    return costs


def s3_requests():
    """Count a whole job's requests, by method, for each of its shards."""
    requests = Counter()
    with local_fleet(s3=True) as fleet, FaultyProxy(fleet.minio.port) as proxy:
        proxy.fault = lambda method, path: requests.update([method])
        fleet.start_workers(environment={"AWS_ENDPOINT_URL": proxy.endpoint})
        run_seconds(fleet, fresh_job(fleet, store_shards(fleet, SHARDS), seed=0))
    return {method: count / SHARDS for method, count in sorted(requests.items())}


def main():
    costs, requests = redis_costs(), s3_requests()
    rows = [
        [name, f"{cpu * 1e6:.0f}", f"{scripts:.1f}", f"{size:.0f}"]
        for name, (cpu, scripts, size) in costs.items()
    ]
    print_table(["", "Redis CPU, microseconds", "scripts", "bytes"], rows)
    print("S3 requests a shard:", ", ".join(f"{count:.2f} {method}" for method, count in requests.items()))

    # A busy worker renews its lease each second, and announces itself every five.
    standing = GPUS * (costs["heartbeat"][0] + costs["announcement"][0] / 5)
    print(f"\nEstimate for {GPUS:,} busy workers, as a share of Redis's one core:")
    rows = [
        [f"{seconds} s", f"{standing + GPUS * costs['task'][0] / seconds:.0%}"] for seconds in (60, 10, 1)
    ]
    print_table(["task length", "Redis"], rows)


if __name__ == "__main__":
    main()
