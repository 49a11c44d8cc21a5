"""One job on one worker and on sixteen, from submission to its manifest.

The workers, Celery, Redis and the stages are real. The model is tiny, and a sleep for each shard stands in
for a large one's forward passes, so this shows the cost of coordination and says nothing of GPUs.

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
        few = store_shards(fleet, 4)
        for workers in (1, args.workers):
            fleet.start_workers(workers - len(fleet.processes))
            # Any worker may get any stage, so all of them import every stage before the clock starts.
            for _ in range(3):
                jobs = [fleet.submit(fresh_job(fleet, few, next(seeds))) for _ in range(workers)]
                for job in jobs:
                    fleet.wait(job, seconds=600)
            labels = {"seconds_per_shard": args.seconds_per_shard}
            times[workers] = run_seconds(fleet, fresh_job(fleet, data, next(seeds), labels=labels))
        rows = [
            [workers, f"{seconds:.1f}", f"{times[1] / seconds:.1f}", f"{times[1] / seconds / workers:.1%}"]
            for workers, seconds in times.items()
        ]
        print_table(["workers", "seconds", "speed-up", "of linear"], rows)


if __name__ == "__main__":
    main()
