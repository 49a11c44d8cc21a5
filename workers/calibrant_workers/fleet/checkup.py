"""What a worker tries, in its child, to find out whether it is fit for work. No job has a part in it."""

import shutil
from contextlib import suppress
from pathlib import Path

from calibrant.errors import CalibrantError, TransientError
from calibrant.spec.job_ids import new_job_id
from calibrant.store import Store
from calibrant.store.identity import read_identity
from calibrant.store.published import artifact_key
from calibrant.system.settings import GIB, MIB, Settings
from calibrant_workers.fleet.protocol import Checkup, Report
from calibrant_workers.pipeline.driver import load_stage

_LEAST_FREE_SHARE = 0.05


def examine(checkup: Checkup, settings: Settings, store: Store) -> Report:
    """Raise whatever is wrong."""
    _try_disk(Path(checkup.scratch), was_full=checkup.code == "disk_full")
    identity = _try_store(store)
    if checkup.stage:
        load_stage(settings, checkup.stage)
    if checkup.code and settings.device == "cuda":
        from calibrant_workers.inference.check import check_device

        if error := check_device(settings).get("error"):
            raise CalibrantError(**error)
    return Report(store=identity, published=bool(checkup.job and store.stat(artifact_key(checkup.job))))


def _try_disk(scratch: Path, *, was_full: bool) -> None:
    """A disk that a task has filled is the worker's fault if there is little room even without that task."""
    scratch.mkdir(parents=True, exist_ok=True)
    try:
        (scratch / "probe").write_bytes(bytes(MIB))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    usage = shutil.disk_usage(scratch.parent)
    if was_full and usage.free < min(GIB, _LEAST_FREE_SHARE * usage.total):
        raise TransientError(
            "disk_full", f"only {usage.free // MIB} MiB are free in CALIBRANT_SCRATCH; free some space"
        )


def _try_store(store: Store) -> str:
    store.check()  # This one does not wait long.
    key = f"work/{new_job_id()}/probe"  # Where gc looks, should it be left behind.
    store.write(key, b"probe")
    try:
        store.read(key)
    finally:
        with suppress(CalibrantError):
            store.delete(key)
    return read_identity(store)
