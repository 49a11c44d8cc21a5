"""Changes to what deployers get, and who made them."""

from datetime import datetime

from calibrant.record import Problem, Record


class Release(Record):
    """One line of a model's history."""

    name: str
    number: int | None = None  # Counts up from 1 within a model. None where nothing had to change.
    action: str  # promote, rollback, unalias, withdraw or restore.
    alias: str | None = None
    job: str | None = None  # What the alias names now, or what was withdrawn or restored.
    previous: str | None = None  # What the alias named before.
    time: datetime
    submitted_by: str | None = None
    note: str | None = None
    forced: bool = False
    warnings: list[Problem] = []  # What force overrode.


class Promotion(Record):
    """What became of a spec's `promote`: either the release, or why there was none."""

    alias: str
    release: Release | None = None
    error: Problem | None = None
