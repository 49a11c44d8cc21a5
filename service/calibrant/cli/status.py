"""`calibrant status`"""

import argparse
import sys
from itertools import islice
from typing import get_args

from calibrant.cli.arguments import non_negative, parse_pairs
from calibrant.cli.progress import describe_count
from calibrant.cli.remote import add_server_option, add_wait_options, wait_and_show
from calibrant.cli.summary import show_result
from calibrant.cli.terminal import format_labels, format_table, format_time, plain, print_json
from calibrant.client import Client
from calibrant.errors import SpecError
from calibrant.jobs.records import Job, JobState


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", nargs="?", metavar="JOB", help="a job's id; without one, jobs are listed")
    add_wait_options(parser)
    parser.add_argument("--name", help="list only jobs of this name")
    parser.add_argument("--label", action="append", default=[], metavar="KEY=VALUE", help="repeatable")
    parser.add_argument("--state", choices=get_args(JobState))
    parser.add_argument("--limit", type=non_negative, default=20, metavar="N", help="the most to list (20)")
    add_server_option(parser)


def run(args: argparse.Namespace) -> int:
    waits = args.wait or args.timeout is not None
    with Client(args.url) as client:
        if args.job is None:
            if waits:
                raise SpecError("invalid_arguments", "name the JOB to wait for")
            found = client.jobs(name=args.name, labels=parse_pairs("--label", args.label), state=args.state)
            _show_list(list(islice(found, min(int(args.limit), sys.maxsize))), args.json)
            return 0
        handle = client.job(args.job)
        if waits:
            return wait_and_show(handle, args)
        job = handle.status()
        if job.ended:
            return show_result(job, handle.manifest() if job.published else None, None, as_json=args.json)
    _show_unfinished(job, args.json)
    return 0


def _show_unfinished(job: Job, as_json: bool) -> None:
    if as_json:
        return print_json(job)
    print(plain(f"{job.name} ({job.id}) is {job.state}"))
    if job.progress:
        print(
            format_table([[stage.stage, stage.state, describe_count(stage)] for stage in job.progress], "  ")
        )
    for wait in job.waiting_for:
        print(plain(f"waiting for {wait.needs}"))
    return None


def _show_list(jobs: list[Job], as_json: bool) -> None:
    rows = [
        [
            job.id,
            job.name or "",
            job.state,
            format_time(job.created_at),
            job.submitted_by or "",
            format_labels(job.labels),
        ]
        for job in jobs
    ]
    if as_json:
        print_json({"jobs": jobs})
    else:
        print(
            format_table([["JOB", "NAME", "STATE", "SUBMITTED", "BY", "LABELS"], *rows])
            if rows
            else "no jobs"
        )
