"""`calibrant rollback`"""

import argparse

from calibrant.cli.releasing import add_alias_argument, add_change_options, name_and_alias, show_release
from calibrant.client import Client


def configure(parser: argparse.ArgumentParser) -> None:
    add_alias_argument(parser)
    parser.add_argument("--force", action="store_true", help="even if the earlier job serves less")
    add_change_options(parser)


def run(args: argparse.Namespace) -> int:
    with Client(args.url) as client:
        return show_release(
            client.rollback(*name_and_alias(args), note=args.note, force=args.force), args.json
        )
