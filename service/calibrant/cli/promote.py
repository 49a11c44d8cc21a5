"""`calibrant promote`"""

import argparse

from calibrant.cli.releasing import add_alias_argument, add_change_options, name_and_alias, show_release
from calibrant.client import Client


def configure(parser: argparse.ArgumentParser) -> None:
    add_alias_argument(parser)
    parser.add_argument("job", metavar="JOB")
    parser.add_argument(
        "--force", action="store_true", help="even if it is not shown to be as good, or serves less"
    )
    add_change_options(parser)


def run(args: argparse.Namespace) -> int:
    name, alias = name_and_alias(args)
    with Client(args.url) as client:
        return show_release(
            client.promote(name, args.job, alias, note=args.note, force=args.force), args.json
        )
