"""Where engines have been verified, under models/<name>/verified/, and notes of those that wait for it.

A result goes by the engine's hash, so it holds for every job that publishes those bytes.
"""

import hashlib
import logging
import re
from datetime import UTC, datetime

from pydantic import ValidationError

from calibrant.catalog import Verification
from calibrant.errors import CalibrantError
from calibrant.hardware.targets import version_numbers
from calibrant.manifest import Manifest
from calibrant.store.base import ObjectInfo, Store
from calibrant.store.index import INDEX

UNVERIFIED = "unverified/"
VERIFIED_FILE = re.compile(r"verified/([0-9a-f]{64})\.[0-9a-f]{16}\.json")
_log = logging.getLogger(__name__)


def record_verification(
    store: Store, name: str, result: Verification, submitted_by: str | None
) -> Verification:
    """It replaces the last one on the same card and driver, so verifying at each start adds no files."""
    result = result.replace(time=datetime.now(UTC), submitted_by=submitted_by)
    place = hashlib.sha256(ascii([result.gpu, result.driver]).encode()).hexdigest()[:16]
    store.write(f"{INDEX}{name}/verified/{result.sha256}.{place}.json", result.model_dump_json().encode())
    return result


def read_verification(store: Store, info: ObjectInfo) -> Verification | None:
    try:
        return Verification.model_validate_json(store.read(info.key))
    except ValidationError:
        _log.warning("verification_unreadable", extra={"key": info.key})
    except CalibrantError as error:
        if error.code != "not_found":
            raise
    return None


def unverified_folder(runtime: str, version: str | None, target: str) -> str:
    return f"{UNVERIFIED}{runtime}/{'.'.join(map(str, version_numbers(version or '0')))}/{target}/"


def note_unverified(store: Store, manifest: Manifest) -> None:
    """A worker that has such a GPU and runtime lists only its own folder."""
    built = (each for each in manifest.engines if each.path and "kept_from" not in each.details)
    for engine in (each for each in built if not each.executed):
        store.create(
            unverified_folder(engine.runtime, engine.runtime_version, engine.target) + manifest.job, b""
        )
