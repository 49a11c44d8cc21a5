"""Printing. Names come from users' files, so control characters in them are shown, not obeyed."""

import json
import re
import sys
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from calibrant.record import Problem

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def plain(text: object) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def say(text: object) -> None:
    """Print for people, on standard error, which leaves standard output to the result."""
    print(plain(text), file=sys.stderr, flush=True)


def warn(problems: Iterable[Problem]) -> None:
    for problem in problems:
        say(f"warning: {problem.message} [{problem.code}]")


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, default=lambda record: record.model_dump(mode="json")))


def format_size(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "bytes" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.2f} GiB"


def format_time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}"


def format_labels(labels: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in labels.items())


def format_table(rows: list[list[str]], indent: str = "") -> str:
    cells = [[plain(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
