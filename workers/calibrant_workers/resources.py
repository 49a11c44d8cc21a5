"""The cores and the memory that this process may use."""

import ctypes
import gc
import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from calibrant.system.settings import Settings


def thread_count(settings: Settings) -> int:
    return settings.threads or _usable_cores()


def memory_limit(settings: Settings) -> int:
    """Return the bytes of host memory that this process may use."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), settings.child_memory_limit]
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limit for limit in limits if limit)


def return_memory() -> None:
    """Give what is free back to the system."""
    gc.collect()
    with suppress(AttributeError):  # Only glibc has this.
        ctypes.CDLL(None).malloc_trim(0)


@cache
def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:  # A container sees all the host's cores, but is throttled to its quota.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):
        return cores
    return min(cores, math.ceil(quota / period))
