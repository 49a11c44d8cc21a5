"""Whether this machine's workers are alive and ready. Each holds a folder, and touches it as it goes."""

import os
import time
from contextlib import suppress
from pathlib import Path

from calibrant.errors import CalibrantError
from calibrant.record import Problem
from calibrant.system.held_folder import is_held
from calibrant.system.settings import Settings

# Readiness is a file's presence, since even a full disk lets that be taken back.
_READY, _PROBLEM = "ready", "problem"


def workers_folder(settings: Settings) -> Path:
    return settings.scratch_root / "workers"


def show_life(folder: Path, is_ready: bool, problem: Problem | None) -> None:
    with suppress(OSError):
        os.utime(folder)
        if is_ready:
            (folder / _READY).touch()
        else:
            (folder / _READY).unlink(missing_ok=True)
            (folder / _PROBLEM).write_text(problem.message if problem else "", "utf-8")


def check_workers(settings: Settings, *, ready: bool = False) -> int:
    """Return how many workers there are; raise if there is none or one is stuck. Redis plays no part."""
    folders = [folder for folder in workers_folder(settings).glob("held-*") if is_held(folder)]
    if not folders:
        raise CalibrantError("worker_not_live", f"no worker is running in {settings.scratch_root}")
    silence = time.time() - min(folder.stat().st_mtime for folder in folders)
    if silence > max(120, 2 * settings.lease_seconds):
        raise CalibrantError("worker_not_live", f"a worker has been stuck for {silence:.0f} s")
    for folder in folders:
        if ready and not (folder / _READY).exists():
            cause = (folder / _PROBLEM).exists() and (folder / _PROBLEM).read_text("utf-8", "replace")
            raise CalibrantError(
                "not_ready", f"a worker takes no work: {cause or 'it is starting, or its disk is full'}"
            )
    return len(folders)
