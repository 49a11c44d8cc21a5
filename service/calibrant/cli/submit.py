"""`calibrant submit`"""

import argparse
import time
from pathlib import Path

from calibrant.artifacts.out_folder import check_out_folder
from calibrant.cli.job_options import add_job_options, spec_from_args
from calibrant.cli.remote import add_server_option, add_wait_options, wait_and_show
from calibrant.cli.terminal import format_size, print_json, say, warn
from calibrant.client import Client

_REPORT_SECONDS = 3


def configure(parser: argparse.ArgumentParser) -> None:
    add_job_options(parser)
    add_server_option(parser)
    add_wait_options(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help="wait, and save the job's files here")
    parser.add_argument("--idempotency-key", metavar="KEY", help="the same key and spec give the same job")


def run(args: argparse.Namespace) -> int:
    spec = spec_from_args(args)
    if args.out:
        check_out_folder(args.out)
    with Client(args.url) as client:
        handle = client.submit(spec, idempotency_key=args.idempotency_key, on_upload=_UploadReport())
        warn(handle.warnings)
        try:
            if args.wait or args.out or args.timeout is not None:
                say(f"submitted {handle.id}")
                return wait_and_show(handle, args, args.out)
            if args.json:
                print_json(handle.status())
            return 0
        finally:
            if not args.json:
                print(handle.id)


class _UploadReport:
    def __init__(self) -> None:
        self._last: float | None = None

    def __call__(self, sent: int, total: int) -> None:
        if self._last is None:
            say(f"uploading {format_size(total)}")
        elif time.monotonic() - self._last > _REPORT_SECONDS:
            say(f"uploaded {format_size(sent)} of {format_size(total)}")
        else:
            return
        self._last = time.monotonic()
