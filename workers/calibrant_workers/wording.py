"""What messages share: long lists kept short, and the name of a model's part."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from calibrant.errors import CalibrantError


def listing(names: Sequence[str], most: int = 5) -> str:
    shown = ", ".join(f'"{name}"' for name in names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


@contextmanager
def naming(part: str | None) -> Iterator[None]:
    try:
        yield
    except CalibrantError as error:
        error.message = f"{part}: {error}" if part else error.message
        raise
