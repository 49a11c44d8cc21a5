"""`calibrant history`"""

import argparse
import sys
from itertools import islice

from calibrant.cli.arguments import non_negative
from calibrant.cli.remote import add_server_option
from calibrant.cli.terminal import format_table, format_time, print_json
from calibrant.client import Client
from calibrant.spec.names import split_reference


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME[@ALIAS]", help="the model's name")
    parser.add_argument("--limit", type=non_negative, default=50, metavar="N", help="the most to list (50)")
    add_server_option(parser)


def run(args: argparse.Namespace) -> int:
    name, alias, job = split_reference(args.name, None, None)
    with Client(args.url) as client:
        found = (
            e for e in client.releases(name) if alias in (None, e.alias) and job in (None, e.job, e.previous)
        )
        releases = list(islice(found, min(int(args.limit), sys.maxsize)))
    rows = [
        [
            format_time(each.time),
            *(text or "" for text in (each.submitted_by, each.action, each.alias, each.previous, each.job)),
            " ".join(
                filter(
                    None,
                    [each.note, "forced:" * each.forced, *(f"[{warning.code}]" for warning in each.warnings)],
                )
            ),
        ]
        for each in releases
    ]
    if args.json:
        print_json({"releases": releases})
    else:
        heading = ["WHEN", "WHO", "DID", "ALIAS", "FROM", "JOB", "NOTE"]
        print(format_table([heading, *rows]) if rows else "nothing has been promoted or withdrawn")
    return 0
