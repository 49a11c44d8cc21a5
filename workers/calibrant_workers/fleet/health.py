"""Whether a worker takes work.

It stops when a checkup fails, and when it keeps failing at a stage that other workers then get through.
Failures alone prove nothing, or one user's broken jobs could stop a fleet. It comes back by itself.
"""

import logging
import math
import time
from collections import Counter

from calibrant.record import Problem
from calibrant.system.settings import Settings

_STREAK = 3
_LONGEST_REST_SECONDS = 600

logger = logging.getLogger(__name__)


class Health:
    def __init__(self, settings: Settings) -> None:
        self.problem: Problem | None = None
        self._settings = settings
        self._due = 0.0  # Of the next checkup.
        self._failed_checkups = 0
        self._rests = 0
        self._streaks: Counter[str] = Counter()  # Failures at each stage since the last success there.
        self._last_failures: dict[str, Problem] = {}
        self._outdone: set[str] = set()

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    @property
    def is_fit(self) -> bool:
        return self._due == math.inf

    def doubt(self) -> None:
        self._due = 0

    def examined(self, problem: Problem | None) -> None:
        self._failed_checkups = self._failed_checkups + 1 if problem else 0
        pause = min(
            self._settings.tick_seconds * 2 ** min(self._failed_checkups - 1, 20),
            self._settings.lease_seconds,
        )
        self._set(problem, pause if problem else math.inf)

    def succeeded(self, stage: str) -> None:
        if self._streaks.pop(stage, 0):
            self._outdone.discard(stage)
            self._rests = 0

    def failed(self, stage: str, problem: Problem) -> None:
        self._streaks[stage] += 1
        self._last_failures[stage] = problem
        self._judge(stage)

    def outdone(self, stage: str) -> None:
        if self._streaks[stage]:
            self._outdone.add(stage)
            self._judge(stage)

    def _judge(self, stage: str) -> None:
        if self._streaks[stage] >= _STREAK and stage in self._outdone and not self.problem:
            self._outdone.remove(stage)
            self._rests += 1
            seconds = min(self._settings.lease_seconds * 2 ** min(self._rests, 20), _LONGEST_REST_SECONDS)
            last = self._last_failures[stage]
            message = (
                f"it failed {self._streaks[stage]} {stage} tasks in a row, which other workers can do, "
                f"and rests for {seconds:g} s. The last time: {last.message}"
            )
            self._set(last.replace(message=message), seconds)

    def _set(self, problem: Problem | None, seconds: float) -> None:
        if problem and not self.problem:
            logger.error("worker_unfit", extra={"code": problem.code, "error": problem.message})
        elif self.problem and not problem:
            logger.info("worker_fit_again")
        self.problem, self._due = problem, time.monotonic() + seconds
