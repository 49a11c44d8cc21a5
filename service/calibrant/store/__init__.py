"""Object storage: an S3 bucket or a folder."""

from pathlib import Path

from calibrant.errors import SpecError
from calibrant.store.base import Store
from calibrant.store.folder import FolderStore

__all__ = ["Store", "open_store"]


def open_store(url: str | Path) -> Store:
    """Open `s3://bucket/prefix` or a folder."""
    location = str(url)
    if location.startswith("s3://"):
        from calibrant.store.s3 import S3Store  # boto3 takes a while to import.

        bucket, _, prefix = location.removeprefix("s3://").partition("/")
        return S3Store(bucket, prefix)
    location = location.removeprefix("file://")
    if "://" in location:
        scheme = location.partition("://")[0]
        raise SpecError(
            "invalid_setting",
            f"the store cannot be at a {scheme}:// address; set CALIBRANT_STORE_URL to s3://bucket/prefix "
            "or a folder, and AWS_ENDPOINT_URL for an S3 service other than Amazon's",
        )
    return FolderStore(Path(location).expanduser())
