"""From an exception in a stage to one line for the user, and a first guess at whose fault it is."""

import errno
import re
import shutil
import traceback
from contextlib import suppress
from pathlib import Path

from calibrant.errors import CalibrantError, TransientError, printable
from calibrant.record import Problem
from calibrant.store.published import STORE_REFUSALS
from calibrant.system.settings import MIB
from calibrant_workers.fleet.protocol import Fault, Report

LONGEST_LINE = 2000
_NO_MEMORY = re.compile(r"bad_alloc|out of memory|failed to allocate|cannot allocate memory", re.IGNORECASE)
# NumPy gives no errno, but one of the last two.
_NO_SPACE = re.compile(
    r"no space left on device|disk quota exceeded|not enough free space|\d+ requested and \d+ written",
    re.IGNORECASE,
)
_NO_SPACE_NUMBERS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_WORKING_FILE = re.compile(r"\b(work/j[0-9a-z]{17}|statistics/[0-9a-f]{40})/")
_KEPT_FILE = re.compile(r"\b(jobs/j[0-9a-z]{17}/|uploads/[0-9a-f]{64})")
# A worker with other keys, settings or packages might not meet these.
_OF_A_WORKER = STORE_REFUSALS | {
    *("cuda_unavailable", "invalid_setting", "missing_dependency", "plugin_unavailable"),
    *("source_not_allowed", "system_error", "unknown_metric", "unsupported_option", "unusable_worker"),
}


def explain(error: Exception, stage: str, scratch: Path) -> Report:
    text = printable(str(error))
    summary = " ".join(f"{type(error).__name__}: {text}".removesuffix(": ").split())[:LONGEST_LINE]
    if not isinstance(error, TransientError) and _is_for_lack_of_space(error, scratch):
        message = f"the disk is full ({text}); free some space, or point CALIBRANT_SCRATCH at a larger disk"
        return _report("interruption", "disk_full", message)
    if isinstance(error, CalibrantError):
        return _report(_blame(error), error.code, text)
    if isinstance(error, PermissionError) and error.filename:
        message = f"the worker's user may not use {printable(str(error.filename))}; check its permissions"
        return _report("environment", "access_denied", message)
    trace = printable("".join(traceback.format_exception(error)))
    if isinstance(error, MemoryError) or _NO_MEMORY.search(text):
        message = f"it ran out of memory ({summary}); try a smaller batch_size or a larger worker"
        return _report("crash", "out_of_memory", message, trace)
    if isinstance(error, ImportError) and not (error.name or "").startswith("calibrant"):
        message = f"the worker cannot load the {stage} stage ({summary}); install calibrant[cpu] or [gpu]"
        return _report("environment", "missing_dependency", message, trace)
    message = f"the {stage} stage failed unexpectedly ({summary}); the worker's log has the details"
    return _report("bug", "internal_error", message, trace)


def _blame(error: CalibrantError) -> Fault:
    is_working = bool(_WORKING_FILE.search(error.message))
    if is_working and error.code in ("not_found", "corrupt_object", "source_changed"):
        return "lost_files"
    if error.code == "store_unavailable":
        return "outage"
    if error.code in STORE_REFUSALS and (is_working or _KEPT_FILE.search(error.message)):
        return "outage"  # No job chooses these keys.
    if isinstance(error, TransientError):
        return "interruption"
    return "environment" if error.code in _OF_A_WORKER else "job"


def _is_for_lack_of_space(error: BaseException | None, scratch: Path) -> bool:
    """Libraries report a short write in all sorts of ways, so the disk itself is asked too."""
    with suppress(OSError):
        if shutil.disk_usage(scratch).free < MIB // 16:
            return True
    while error is not None:
        if getattr(error, "errno", None) in _NO_SPACE_NUMBERS or _NO_SPACE.search(str(error)):
            return True
        error = error.__cause__ or error.__context__
    return False


def _report(fault: Fault, code: str, message: str, trace: str | None = None) -> Report:
    return Report(problem=Problem(code=code, message=message), fault=fault, traceback=trace)
