"""What a token with `names` may read. It is settled when a job is submitted, and stored with the job."""

import hashlib
from fnmatch import fnmatchcase

from calibrant.errors import CalibrantError
from calibrant.record import Record


class Boundary(Record):
    token: str  # Its name.
    names: tuple[str, ...]  # Patterns of its models.
    # Uploads taken over from an earlier job of those models, by address, each with the token that had to
    # send it for that job. None is anyone, for a job that had no boundary.
    borrowed: dict[str, str | None] = {}

    def sees(self, name: str | None) -> bool:
        return name is not None and any(fnmatchcase(name, pattern) for pattern in self.names)

    def sender_of(self, upload: str) -> str | None:
        return self.borrowed.get(upload, self.token)

    @property
    def cache_scope(self) -> str:
        """Tokens with the same names see the same jobs, so a result that one reuses tells it nothing new."""
        return hashlib.sha256(" ".join(sorted(set(self.names))).encode()).hexdigest()[:32]

    def refusal(self, consequence: str = "") -> CalibrantError:
        """It must read the same whether or not the thing that was asked for exists."""
        limit = f'the token "{self.token}" is only for models named {" or ".join(self.names)}'
        return CalibrantError("forbidden", f"{limit}, {consequence}" if consequence else limit)
