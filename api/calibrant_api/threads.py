"""A pool of threads for each thing that a request can wait on, so that a silent one starves none of the rest.

The framework's own pool, in which plain routes run, is Redis's.
"""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import ParamSpec, TypeVar

from anyio import CapacityLimiter, to_thread
from anyio.lowlevel import RunVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Pool:
    def __init__(self, name: str, threads: int) -> None:
        self.threads = threads
        self._limiter: RunVar[CapacityLimiter] = RunVar(name)

    def __call__(self, function: Callable[Arguments, Result]) -> Callable[Arguments, Awaitable[Result]]:
        @functools.wraps(function)
        async def run(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
            if self._limiter.get(None) is None:
                self._limiter.set(CapacityLimiter(self.threads))
            call = functools.partial(function, *arguments, **named)
            return await to_thread.run_sync(call, limiter=self._limiter.get())

        return run

    async def iterate(self, chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
        while (chunk := await self(lambda: next(chunks, None))()) is not None:
            yield chunk


on_store = Pool("store", 32)
on_upload = Pool("upload", 16)  # Passing one on to the store can take minutes.
on_machine = Pool("machine", 8)  # Parsing, and the local disk.
on_probe = Pool("probe", 4)
