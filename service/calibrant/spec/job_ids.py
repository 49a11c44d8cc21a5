"""Job ids, which hold the time of submission."""

import re
import secrets
import time
from datetime import UTC, datetime, timedelta

JOB_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
ISSUED_JOB_ID = re.compile(r"j[0-9a-z]{17}")  # What the ledger hands out today.

_ALPHABET = "0123456789abcdefghjkmnpqrstvwxyz"
_AS_BASE_32 = str.maketrans(_ALPHABET, "0123456789abcdefghijklmnopqrstuv")
_LONGEST_JOB = timedelta(days=31)


def new_job_id() -> str:
    """Ids sort by the time of submission, which is how a queue breaks ties."""
    milliseconds, microseconds = divmod(time.time_ns() // 1000, 1000)
    number = milliseconds << 40 | microseconds << 30 | secrets.randbits(30)
    return "j" + "".join(_ALPHABET[number >> shift & 31] for shift in range(80, -1, -5))


def submitted_at(job: str, published: datetime) -> datetime:
    """For an id that the ledger cannot have issued for this publication, its time stands in."""
    if not re.fullmatch(f"j[{_ALPHABET}]{{17}}", job):
        return published
    moment = datetime.fromtimestamp(int(job[1:10].translate(_AS_BASE_32), 32) / 1000, UTC)
    return moment if published - _LONGEST_JOB < moment < published else published
