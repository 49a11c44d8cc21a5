"""One job on one worker and on sixteen, from submission to its manifest.

The workers, Celery, Redis and the stages are real. The model is tiny, and each collect task is padded with
sleep to a fixed time a shard, so that workers sharing a few cores behave as if each had a machine. This shows
the cost of coordination and of the serial stages, and says nothing of GPUs.

python -m benchmarks.worker_scale [--s3] [--workers N] [--shards N] [--seconds-per-shard S]
"""

import argparse
from itertools import count

from benchmarks.local_fleet import fresh_job, local_fleet, run_seconds, store_shards
from benchmarks.timing import print_machine, print_table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--s3", action="store_true", help="use MinIO instead of a folder")
    parser.add_argument("--workers", type=int, default=16)
    parser.add_argument("--shards", type=int, default=256)
    parser.add_argument("--seconds-per-shard", default="1")
    args = parser.parse_args()
    with local_fleet(s3=args.s3) as fleet:
        print_machine(fleet.settings)
        fleet.reconcile()
        data, seeds, times = store_shards(fleet, args.shards), count(), {}
        labels = {"seconds_per_shard": args.seconds_per_shard}
        for workers in (1, args.workers):
            fleet.start_workers(workers - len(fleet.processes))
            # One task for each worker, so that none is still importing when the clock starts.
            run_seconds(fleet, fresh_job(fleet, store_shards(fleet, 4 * workers), next(seeds), labels=labels))
            times[workers] = run_seconds(fleet, fresh_job(fleet, data, next(seeds), labels=labels))
            stages = fleet.ledger.list_jobs(limit=1).jobs[0].progress
            print(
                workers, "workers, worker seconds:", ", ".join(f"{s.stage} {s.seconds:.1f}" for s in stages)
            )
        rows = [
            [workers, f"{seconds:.1f}", f"{times[1] / seconds:.1f}", f"{times[1] / seconds / workers:.1%}"]
            for workers, seconds in times.items()
        ]
        print_table(["workers", "seconds", "speed-up", "of linear"], rows)


if __name__ == "__main__":
    main()
