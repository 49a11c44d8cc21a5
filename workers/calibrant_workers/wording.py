"""Long lists, kept short in messages."""

from collections.abc import Sequence


def listing(names: Sequence[str], most: int = 5) -> str:
    shown = ", ".join(f'"{name}"' for name in names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown
