"""`calibrant gc`"""

import argparse
from contextlib import ExitStack, closing

from calibrant.cli.arguments import non_negative
from calibrant.cli.terminal import format_size, format_table, print_json
from calibrant.errors import SpecError
from calibrant.store import open_store
from calibrant.system.settings import Settings

_KEPT = {"jobs": "records of ended jobs", "uploads": "uploaded files", "statistics": "cached statistics"}


def configure(parser: argparse.ArgumentParser) -> None:
    for kind, what in _KEPT.items():
        text = f"keep {what} this long (CALIBRANT_KEEP_{kind.upper()}_DAYS)"
        parser.add_argument(f"--{kind}-days", type=non_negative, metavar="DAYS", help=text)
    parser.add_argument(
        "--published-days",
        type=non_negative,
        metavar="DAYS",
        help="also remove older jobs' published files, but for the newest engines and what aliases need",
    )
    parser.add_argument("--dry-run", action="store_true", help="say what would go, and remove nothing")


def run(args: argparse.Namespace) -> int:
    from calibrant.embedded import attach
    from calibrant.embedded.places import server_folder
    from calibrant.embedded.stack import start_stack
    from calibrant.jobs.ledger import Ledger
    from calibrant.jobs.retention import GarbageCollector, Policy

    given = Settings.load()
    settings = attach(given)
    if given.store_url and not settings.redis_url:
        raise SpecError(
            "invalid_setting", "set CALIBRANT_REDIS_URL too, so that running jobs' files are spared"
        )
    days = {kind: getattr(settings, f"keep_{kind}_days") for kind in _KEPT}
    days |= {
        kind: flag for kind in [*_KEPT, "published"] if (flag := getattr(args, f"{kind}_days")) is not None
    }
    with ExitStack() as stack:
        if not settings.redis_url and server_folder(settings).is_dir():
            # A stopped `serve` has job records to remove, and unfinished jobs whose files must stay.
            settings = stack.enter_context(start_stack(settings, workers=0)).settings
        ledger = stack.enter_context(closing(Ledger(settings))) if settings.redis_url else None
        collector = GarbageCollector(ledger, open_store(str(settings.store_url)), dry_run=args.dry_run)
        removed = collector.collect(Policy(**days))
    if args.json:
        print_json({"dry_run": args.dry_run, "removed": removed})
        return 0
    rows = [
        [kind.replace("_", " "), f"{total.count:,}", format_size(total.size) if total.size else ""]
        for kind, total in removed.items()
    ]
    print("Would remove" if args.dry_run else "Removed", format_table(rows, "  "), sep="\n")
    return 0
