"""The --workers flag of `run` and `serve`."""

import argparse

_MOST_WORKERS = 64


def add_workers_option(parser: argparse.ArgumentParser, *, least: int, default: int = 1) -> None:
    def count(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= _MOST_WORKERS):
            raise argparse.ArgumentTypeError(f'takes a number from {least} to {_MOST_WORKERS}, not "{text}"')
        return int(text)

    parser.add_argument(
        "--workers", type=count, default=default, metavar="N", help=f"workers to start (default: {default})"
    )
