"""A job of 10,000 tiny shards against one of 1,000, through the real stages on warm workers.

python -m benchmarks.shard_scale [--s3] [--workers N]
"""

import argparse
import threading
from contextlib import contextmanager, suppress

import psutil

from benchmarks.local_fleet import fresh_job, local_fleet, redis_usage, run_seconds, store_shards
from benchmarks.timing import print_machine, print_table


@contextmanager
def peak_memory(workers):
    """Yield a list whose one item becomes the largest resident size of a worker with its child."""
    peak, done = [0], threading.Event()

    def watch():
        while not done.wait(0.2):
            for worker in map(psutil.Process, (worker.pid for worker in workers)):
                with suppress(psutil.Error):
                    peak[0] = max(
                        peak[0], sum(each.memory_info().rss for each in [worker, *worker.children()])
                    )

    threading.Thread(target=watch).start()
    try:
        yield peak
    finally:
        done.set()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--s3", action="store_true", help="use MinIO instead of a folder")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--shards", type=int, default=1000, help="of the smaller job")
    args = parser.parse_args()
    with local_fleet(s3=args.s3) as fleet:
        print_machine(fleet.settings)
        workers = fleet.reconcile().start_workers(args.workers)
        run_seconds(fleet, fresh_job(fleet, store_shards(fleet, 200), seed=0))
        rows, times = [], []
        for count in (args.shards, 10 * args.shards):
            spec = fresh_job(fleet, store_shards(fleet, count), seed=count)
            before = redis_usage(fleet)
            with peak_memory(workers) as peak:
                times.append(run_seconds(fleet, spec))
            _, scripts, traffic = redis_usage(fleet) - before
            stages = fleet.ledger.list_jobs(limit=1).jobs[0].progress
            print(count, "shards, worker seconds:", ", ".join(f"{s.stage} {s.seconds:.1f}" for s in stages))
            rows.append([count, f"{times[-1]:.1f}", peak[0] >> 20, int(scripts), f"{traffic / 1024:.0f}"])
        print_table(["shards", "seconds", "worker MiB", "Redis scripts", "Redis KiB"], rows)
        print(f"ten times the shards took {times[1] / times[0]:.1f} times as long")


if __name__ == "__main__":
    main()
