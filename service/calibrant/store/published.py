"""What a job published, under jobs/<id>/."""

from collections.abc import Collection
from pathlib import Path

from calibrant.artifacts.out_folder import MANIFEST_NAME, parse_manifest, save_artifacts
from calibrant.errors import CalibrantError
from calibrant.manifest import Manifest
from calibrant.spec.job_ids import JOB_ID
from calibrant.store.base import Store

# Codes with which a store turns down a request, whatever was asked for.
STORE_REFUSALS = frozenset({"access_denied", "bucket_not_found", "store_error"})


def artifact_key(job: str, path: str = MANIFEST_NAME) -> str:
    return f"jobs/{job}/{path}"


def read_manifest_bytes(store: Store, job: str) -> bytes | None:
    try:
        return store.read(artifact_key(job))
    except CalibrantError as error:
        if error.code == "not_found":
            return None
        raise


def read_manifest(store: Store, job: str) -> Manifest | None:
    content = read_manifest_bytes(store, job)
    return None if content is None else parse_manifest(content)


def require_manifest(store: Store, job: str) -> Manifest:
    if (manifest := read_manifest(store, job)) is None:
        raise CalibrantError("not_published", f"the files of job {job} have been removed")
    return manifest


def published_name(store: Store, job: str) -> str | None:
    """The model that a job's files belong to. None also for a manifest that cannot say."""
    content = read_manifest_bytes(store, job) if JOB_ID.fullmatch(job) else None
    try:
        return parse_manifest(content).name if content else None
    except CalibrantError:
        return None


def export_job(store: Store, job: str, out: Path, inputs: Collection[Path] = ()) -> Manifest | None:
    """Copy a job's artifacts into `out`. Return None, and leave `out` alone, if it published nothing."""
    content = read_manifest_bytes(store, job)
    if content is None:
        return None
    return save_artifacts(content, lambda path: store.stream(artifact_key(job, path)), out, inputs)
