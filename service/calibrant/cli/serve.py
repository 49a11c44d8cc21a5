"""`calibrant serve`: the HTTP API, the reconciler and any workers, with Redis unless one is named."""

import argparse
import os
import signal
import sys
import threading
import time
from contextlib import closing, suppress

from calibrant.cli.extras import load
from calibrant.cli.local_workers import add_workers_option, require_worker_packages
from calibrant.cli.terminal import print_json
from calibrant.embedded.stack import start_stack, this_machine, with_runtime_of
from calibrant.store import open_store
from calibrant.system.logs import configure_logging
from calibrant.system.settings import Settings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--host", default="127.0.0.1", help="any but loopback needs a token (default: %(default)s)"
    )
    parser.add_argument("--port", type=_port, default=8000, help="0 picks a free one (default: %(default)s)")
    add_workers_option(parser, least=0)


def run(args: argparse.Namespace) -> int:
    from calibrant.jobs.ledger import Ledger
    from calibrant.jobs.reconciler import Reconciler

    settings, machine = Settings.load(), None
    if settings.redis_url is None or args.workers:
        settings = with_runtime_of(machine := this_machine(), settings)
    server = load("calibrant_api.server")
    if args.workers:
        require_worker_packages(f"serve --workers {args.workers}")
    configure_logging(settings)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),  # This is how a server is meant to end.
        closing(server.bind(settings, args.host, args.port)) as listener,
        start_stack(settings, workers=args.workers, machine=machine, on_failure=_interrupt) as stack,
        closing(Ledger(stack.settings)) as ledger,
        Reconciler(ledger, open_store(str(stack.settings.store_url))),
    ):
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        try:
            server.serve(stack.settings, listener, on_ready=lambda: _announce(url, as_json=args.json))
        finally:
            stack.check()
    _abandon_stuck_requests()
    return 0


def _abandon_stuck_requests() -> None:
    """Python would wait minutes for a thread that a silent store holds. All else has been stopped by now."""
    give_up = time.monotonic() + 1
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.main_thread():
            thread.join(max(0, give_up - time.monotonic()))
            if thread.is_alive():
                os._exit(0)


def _announce(url: str, *, as_json: bool) -> None:
    if as_json:
        print_json({"url": url})
    else:
        print(f"Calibrant is serving at {url}")
    sys.stdout.flush()


def _interrupt() -> None:
    os.kill(os.getpid(), signal.SIGTERM)


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**16):
        raise argparse.ArgumentTypeError(f'takes a number from 0 to 65535, not "{text}"')
    return int(text)
