"""`calibrant worker`: take tasks until told to stop."""

import argparse
import logging

from calibrant.cli.extras import load
from calibrant.cli.local_workers import require_worker_packages
from calibrant.cli.terminal import print_json
from calibrant.embedded import attach
from calibrant.system.liveness import check_workers
from calibrant.system.logs import configure_logging
from calibrant.system.settings import Settings

logger = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--queues",
        action="append",
        metavar="NAMES",
        help="with commas: control, calibrate, build, build.tensorrt.sm75... (default: all it can serve)",
    )
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], help="what to calibrate on")
    parser.add_argument("--check", action="store_true", help="only check that the worker here is alive")
    parser.add_argument("--ready", action="store_true", help="only check that it is also fit for work")


def run(args: argparse.Namespace) -> int:
    settings = Settings.load()
    if args.check or args.ready:
        workers = check_workers(settings, ready=args.ready)
        if args.json:
            print_json({"workers": workers})
        return 0
    require_worker_packages("worker")
    if args.queues:
        settings = settings.replace(queues=",".join(args.queues).replace(",", " ").split())
    if args.device:
        settings = settings.replace(device=args.device)
    attached = attach(settings)
    attached.require_redis_url()
    configure_logging(settings)
    if settings.redis_url and not settings.store_url:
        logger.warning("store_defaulted", extra={"store": attached.store_url, "set": "CALIBRANT_STORE_URL"})
    load("calibrant_workers.fleet.worker").work(attached)
    return 0
