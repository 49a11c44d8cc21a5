"""The one policy for trying something again at once. The ledger schedules a task's or a webhook's retries."""

import math
import random
import time
from collections.abc import Callable

_FIRST_PAUSE = 0.05


class Backoff:
    """Pauses that double, with jitter, until the tries or the seconds since the first failure are spent."""

    def __init__(self, *, tries: float = math.inf, seconds: float = math.inf, longest: float = 2) -> None:
        self._tries, self._seconds, self._longest = tries, seconds, longest
        self.reset()

    def reset(self) -> None:
        """Start afresh, after some progress."""
        self.failures, self._pause, self._give_up = 0, _FIRST_PAUSE, math.inf

    def wait(self, sleep: Callable[[float], None] = time.sleep) -> bool:
        """Note a failure. Pause before the next try, or return False if there is to be none."""
        self.failures += 1
        self._pause = min(2 * self._pause, self._longest)
        self._give_up = min(self._give_up, time.monotonic() + self._seconds)
        pause = self._pause * random.uniform(0.5, 1)
        if self.failures >= self._tries or time.monotonic() + pause > self._give_up:
            return False
        sleep(pause)
        return True
