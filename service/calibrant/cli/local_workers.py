"""What the commands that start workers share."""

import argparse
from importlib.util import find_spec

from calibrant.cli.extras import missing_extra

_MOST_WORKERS = 64
_NEEDED = ("celery", "redis", "psutil", "onnx")


def require_worker_packages(command: str) -> None:
    """Say what to install now, since a worker imports these only when a task comes."""
    if missing := next((module for module in _NEEDED if find_spec(module) is None), None):
        raise missing_extra(command, missing)


def add_workers_option(parser: argparse.ArgumentParser, *, least: int, default: int = 1) -> None:
    def count(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= _MOST_WORKERS):
            raise argparse.ArgumentTypeError(f'takes a number from {least} to {_MOST_WORKERS}, not "{text}"')
        return int(text)

    parser.add_argument(
        "--workers",
        type=count,
        default=default,
        metavar="N",
        help=f"workers to start, spread over the GPUs (default: {default})",
    )
