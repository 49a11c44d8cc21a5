"""The time that a caller gives a wait."""

import time

from calibrant.errors import CalibrantError


class WaitTimeoutError(CalibrantError, TimeoutError):
    """The wait is over, but the job goes on."""

    def __init__(self, job_id: str, timeout: float, outage: Exception | None = None) -> None:
        news = f"has not ended after {timeout:g} s, and goes on"
        if outage:
            news = f"was not seen to end in {timeout:g} s: {outage}"
        super().__init__("wait_timeout", f"job {job_id} {news}")
        self.job_id = job_id


class Deadline:
    def __init__(self, job_id: str, timeout: float) -> None:
        self._job_id = job_id
        self._timeout = timeout
        self._end = time.monotonic() + timeout

    @property
    def seconds_left(self) -> float:
        return max(0, self._end - time.monotonic())

    def check(self, outage: Exception | None = None) -> None:
        if not self.seconds_left:
            raise WaitTimeoutError(self._job_id, self._timeout, outage)

    def sleep(self, seconds: float) -> None:
        time.sleep(min(seconds, self.seconds_left))
