"""`calibrant logs`"""

import argparse

from calibrant.cli.remote import add_server_option
from calibrant.cli.terminal import plain
from calibrant.client import Client


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB")
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the job ends")
    add_server_option(parser)


def run(args: argparse.Namespace) -> int:
    with Client(args.url) as client:
        handle = client.job(args.job)
        for event in handle.events() if args.follow else handle.log():
            line = f"{event.time.astimezone():%Y-%m-%d %H:%M:%S}  {event.stage or '':<11} {event.message}"
            print(event.model_dump_json() if args.json else plain(line), flush=True)
    return 0
