"""A remote object as a seekable file, fetched in ranges ahead of its reader and held only in memory.

A reader may take turns between several places, as between the arrays of an .npz. Each place is a run, which
is fetched further ahead the longer it goes on, and the runs divide one budget by how fast each is read.
"""

import errno
import hashlib
import io
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

PART_BYTES = 16 << 20  # The most that one request asks for.
AHEAD_BYTES = 64 << 20  # An object no larger than this is held whole.
_LEAST_BYTES = 64 << 10  # Of a request; also how far a run can skip on, or step back.
_PARTS_AHEAD = 4
_MOST_RUNS = 256
_THREADS = 8


class _Part(NamedTuple):
    start: int
    stop: int
    content: Future[bytes]


@dataclass(eq=False)
class _Run:
    """Its times are counted in bytes read from the whole file."""

    stop: int
    begun: int
    used: int
    read: int = 0
    parts: deque[_Part] = field(default_factory=deque)


class RangedFile(io.RawIOBase):
    """For one thread. `fetch` returns the bytes between two offsets, and is called from others."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int, *, hashed: bool = False) -> None:
        self.size = size
        self.is_held = size <= AHEAD_BYTES
        self.failure: Exception | None = None  # Kept, since a parser may take it for damage.
        self._fetch = fetch
        self._pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="range")
        self._runs: list[_Run] = []  # The latest used is last.
        self._position = self._clock = 0
        self._digest = hashlib.sha256()
        self._hashed = 0 if hashed else size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        content = self._read(self._position, len(target))
        target[: len(content)] = content
        self._position += len(content)
        return len(content)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._runs.clear()
        super().close()

    def sha256(self) -> str:
        """Fetch whatever was not read in order, and return the hash of a file that was opened as `hashed`."""
        while self._hashed < self.size:
            self._read(self._hashed, PART_BYTES)
        return self._digest.hexdigest()

    def expect(self, start: int, stop: int) -> None:
        if 0 <= start < self.size:
            self._extend(self._run_at(start), min(stop, start + AHEAD_BYTES // 32))

    def _read(self, start: int, most: int) -> memoryview:
        if start >= self.size:
            return memoryview(b"")
        try:
            run = self._run_at(start)
            self._extend(run, start + min(most or 1, AHEAD_BYTES))
            for part in run.parts:
                if part.start <= self._hashed < part.stop:
                    self._digest.update(memoryview(part.content.result())[self._hashed - part.start :])
                    self._hashed = part.stop
                if start < part.stop:
                    break
            self._advance(run, start, min(most, part.stop - start))
            return memoryview(part.content.result())[start - part.start :][:most]
        except Exception as error:
            self.failure = error
            raise

    def _run_at(self, position: int) -> _Run:
        if self.is_held:
            if not self._runs:
                self._runs.append(_Run(0, 0, 0))
                self._extend(self._runs[0], self.size)
            return self._runs[0]
        near = [run for run in self._runs if run.parts[0].start <= position < run.stop + _LEAST_BYTES]
        run = max(near, key=lambda run: run.stop, default=None) or _Run(position, self._clock, self._clock)
        run.used = self._clock
        others = [each for each in self._runs if each is not run and self._clock - each.used <= AHEAD_BYTES]
        self._runs = [*others[-_MOST_RUNS:], run]
        return run

    def _advance(self, run: _Run, start: int, count: int) -> None:
        if self.is_held:
            return
        self._clock += count
        run.used, run.read = self._clock, run.read + count
        while run.parts[0].stop + _LEAST_BYTES <= start:
            run.parts.popleft()
        share = AHEAD_BYTES * run.read // max(self._clock - run.begun, 1)
        ahead = min(run.read, share)  # No more is ever fetched in vain than was of use.
        step = min(ahead, share // _PARTS_AHEAD)
        while step >= 4 * _LEAST_BYTES and run.stop < self.size and run.stop + step <= start + count + ahead:
            self._extend(run, run.stop + step)

    def _extend(self, run: _Run, stop: int) -> None:
        while run.stop < min(stop, self.size) or not run.parts:
            end = min(max(stop, run.stop + _LEAST_BYTES), run.stop + PART_BYTES, self.size)
            run.parts.append(_Part(run.stop, end, self._pool.submit(self._fetch, run.stop, end)))
            run.stop = end


def read_soon(file: IO[bytes], start: int, stop: int) -> None:
    """Announce a jump, so that a remote file has the bytes on their way by then."""
    if isinstance(file, io.BufferedReader) and isinstance(file.raw, RangedFile):
        file.raw.expect(start, stop)
