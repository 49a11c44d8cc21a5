"""What the commands that talk to a server share."""

import argparse
import math
from pathlib import Path

from calibrant.cli.arguments import non_negative
from calibrant.cli.progress import follow
from calibrant.cli.summary import show_result
from calibrant.cli.terminal import say
from calibrant.client import JobHandle
from calibrant.client.deadline import Deadline
from calibrant.jobs.records import Job

_POLL_SECONDS = 0.3


def add_server_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help="the server (CALIBRANT_URL, or http://127.0.0.1:8000)")


def add_wait_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--wait", action="store_true", help="show progress, and exit as the job ends")
    parser.add_argument("--timeout", type=non_negative, metavar="SECONDS", help="wait this long at most")


def wait_and_show(handle: JobHandle, args: argparse.Namespace, out: Path | None = None) -> int:
    deadline = Deadline(handle.id, math.inf if args.timeout is None else args.timeout)

    def get_job() -> Job:
        job = handle.status(deadline=deadline)
        if not job.ended:
            deadline.check()
        return job

    try:
        job = follow(get_job, lambda after: handle.log(after, deadline=deadline), _POLL_SECONDS)
    except KeyboardInterrupt:
        say(f"the job goes on; stop it with: calibrant cancel {handle.id}")
        raise
    manifest = None
    if job.published:
        manifest = handle.download(out) if out else handle.manifest()
    return show_result(job, manifest, out, as_json=args.json)
