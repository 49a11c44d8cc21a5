"""`calibrant cancel`"""

import argparse

from calibrant.cli.remote import add_server_option
from calibrant.cli.terminal import print_json
from calibrant.client import Client


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB")
    add_server_option(parser)


def run(args: argparse.Namespace) -> int:
    with Client(args.url) as client:
        job = client.job(args.job).cancel()
    if args.json:
        print_json(job)
    else:
        print(
            f"{job.id} is cancelled"
            if job.state == "cancelled"
            else f"{job.id} had already ended as {job.state}"
        )
    return 0
