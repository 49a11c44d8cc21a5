"""A model's releases, as numbered files under models/<name>/releases/ that never change.

Each holds one change and the whole state after it, so that an alias resolves with one read. A file is
created only if its number is free, which puts changes that race in one order.
"""

import re
from typing import Self

from pydantic import ValidationError

from calibrant.errors import CalibrantError
from calibrant.record import Record
from calibrant.releases import Release
from calibrant.store.base import Store

LOG_FORMAT = 1
LOG_FILE = re.compile(r"releases/(\d{8})\.json")
MAX_ROLLBACKS = 100
_REMEMBERED_REQUESTS = 100


class UnreadableReleaseError(CalibrantError):
    pass


class Standing(Record):
    format: int = LOG_FORMAT
    release: Release | None = None  # The change that led here.
    aliases: dict[str, list[str]] = {}  # The job that each names, and then those that it named before.
    withdrawn: list[str] = []
    requests: dict[str, int] = {}  # The number of the change that each of the latest made.

    @property
    def named(self) -> dict[str, str]:
        return {alias: jobs[0] for alias, jobs in sorted(self.aliases.items())}

    @property
    def held(self) -> set[str]:
        return {job for jobs in self.aliases.values() for job in jobs}

    def aliases_of(self, job: str) -> list[str]:
        return [alias for alias, named in self.named.items() if named == job]

    def after(self, release: Release, request: str | None) -> Self:
        aliases, withdrawn = dict(self.aliases), [job for job in self.withdrawn if job != release.job]
        match release:
            case Release(action="promote", alias=str(alias), job=str(job)):
                aliases[alias] = [job, *aliases.get(alias, [])[:MAX_ROLLBACKS]]
            case Release(action="rollback", alias=str(alias), job=str(job)):
                aliases[alias] = aliases[alias][aliases[alias].index(job) :]
            case Release(action="unalias", alias=str(alias)):
                del aliases[alias]
            case Release(action="withdraw", job=str(job)):
                withdrawn.append(job)
        requests = [*self.requests.items(), *([(request, release.number)] if request else [])]
        return self.replace(
            release=release,
            aliases=aliases,
            withdrawn=withdrawn,
            requests=dict(requests[-_REMEMBERED_REQUESTS:]),
        )


def log_file(number: int) -> str:
    return f"releases/{number:08d}.json"


def read_standing(store: Store, key: str) -> Standing:
    """Passing over a file would quietly give deployers an earlier job, so this raises instead."""
    try:
        standing = Standing.model_validate_json(store.read(key))
    except ValidationError:
        raise UnreadableReleaseError(
            "corrupt_object",
            f"{key} in the store is damaged; restore it, or remove it to go back to the release before it",
        ) from None
    if standing.format > LOG_FORMAT:
        raise UnreadableReleaseError(
            "newer_format", f"{key} was written by a newer Calibrant; upgrade this one"
        )
    return standing
