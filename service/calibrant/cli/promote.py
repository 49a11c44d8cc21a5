"""`calibrant promote`"""

import argparse

from calibrant.cli.arguments import non_negative
from calibrant.cli.releasing import add_alias_argument, add_change_options, name_and_alias, show_release
from calibrant.client import Client
from calibrant.client.client import VERIFYING_SECONDS


def configure(parser: argparse.ArgumentParser) -> None:
    add_alias_argument(parser)
    parser.add_argument("job", metavar="JOB")
    parser.add_argument(
        "--force", action="store_true", help="even if it is not shown to be as good, or serves less"
    )
    parser.add_argument(
        "--require-verified", action="store_true", help="wait until each engine has passed on a GPU"
    )
    parser.add_argument(
        "--timeout",
        type=non_negative,
        default=VERIFYING_SECONDS,
        metavar="SECONDS",
        help=f"wait this long for that ({VERIFYING_SECONDS})",
    )
    add_change_options(parser)


def run(args: argparse.Namespace) -> int:
    name, alias = name_and_alias(args)
    with Client(args.url) as client:
        terms = {each: getattr(args, each) for each in ("note", "force", "require_verified", "timeout")}
        return show_release(client.promote(name, args.job, alias, **terms), args.json)
