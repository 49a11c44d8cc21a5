"""Working on several items at once, with the results in order and memory bounded."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from calibrant.system.settings import Settings
from calibrant_workers.resources import thread_count

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_SIDE_BY_SIDE = 4  # Each may hold a few copies of a weight.


def in_order(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """Unlike an executor's `map`, take an item only when a thread is about to be free for it."""
    with ThreadPoolExecutor(threads) as pool:
        running: deque[Future[Result]] = deque()
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def side_by_side(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """For work on large arrays, which releases the GIL."""
    with ThreadPoolExecutor(array_threads()) as pool:
        return list(pool.map(work, items))


@cache
def array_threads() -> int:
    return min(thread_count(Settings.load()), _MOST_SIDE_BY_SIDE)
