"""`calibrant withdraw`"""

import argparse

from calibrant.cli.releasing import add_change_options, show_release
from calibrant.client import Client


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the model's name")
    parser.add_argument("job", metavar="JOB")
    parser.add_argument("--undo", action="store_true", help="offer it again")
    add_change_options(parser)


def run(args: argparse.Namespace) -> int:
    with Client(args.url) as client:
        return show_release(client.withdraw(args.name, args.job, note=args.note, undo=args.undo), args.json)
