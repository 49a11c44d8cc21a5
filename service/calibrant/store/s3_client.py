"""boto3 clients, and their errors in words."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import boto3
from boto3.exceptions import S3UploadFailedError
from botocore import exceptions
from botocore.config import Config

from calibrant.errors import CalibrantError, SpecError, TransientError
from calibrant.store.base import not_found, source_changed

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_Variables = tuple[tuple[str, str], ...]
_PATIENT = Config(
    signature_version="s3v4",
    retries={"mode": "standard", "total_max_attempts": 4},
    connect_timeout=10,
    read_timeout=60,
    max_pool_connections=64,
)
_HASTY = _PATIENT.merge(
    Config(retries={"mode": "standard", "total_max_attempts": 1}, connect_timeout=3, read_timeout=3)
)
_WORTH_RETRYING = {
    "ExpiredToken",
    "RequestTimeout",
    "BadDigest",
    "IncompleteBody",
    "ConditionalRequestConflict",
}


def s3_client(*, hasty: bool = False) -> "S3Client":
    """Return a shared client. A new one is slow to make, but a fork cannot use its parent's sockets."""
    return _client(os.getpid(), _variables(), _HASTY if hasty else _PATIENT)


def link_signer(bucket: str) -> "S3Client":
    """Return a client for the bucket's own region. boto3 follows a redirect there, but a link cannot."""
    return _link_signer(os.getpid(), _variables(), bucket)


def _variables() -> _Variables:
    return tuple(sorted((name, os.environ[name]) for name in os.environ if name.startswith("AWS_")))


@functools.lru_cache(maxsize=8)
def _link_signer(pid: int, variables: _Variables, bucket: str) -> "S3Client":
    client = s3_client()
    try:
        headers = client.head_bucket(Bucket=bucket)["ResponseMetadata"]["HTTPHeaders"]
    except exceptions.ClientError as error:
        if status_of(error) >= 500:
            raise
        headers = error.response["ResponseMetadata"]["HTTPHeaders"]  # A refusal names the region too.
    own = Config(region_name=headers.get("x-amz-bucket-region", client.meta.region_name))
    if client.meta.endpoint_url.endswith(".amazonaws.com"):
        own = own.merge(Config(s3={"addressing_style": "virtual"}))  # Or boto3 names the global host.
    return _client(pid, variables, _PATIENT.merge(own))


@functools.lru_cache(maxsize=8)
def _client(pid: int, variables: _Variables, config: Config) -> "S3Client":
    try:
        return boto3.Session().client("s3", config=config)
    except (exceptions.BotoCoreError, ValueError) as error:
        raise SpecError("invalid_setting", f"the AWS_* settings are wrong: {error}") from None


def status_of(error: exceptions.ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


@contextmanager
def explained(uri: str) -> Iterator[None]:
    try:
        yield
    except S3UploadFailedError as error:
        cause = error.__context__
        raise (
            _refusal(cause, uri) if isinstance(cause, exceptions.ClientError) else _outage(error, uri)
        ) from None
    except exceptions.ClientError as error:
        raise _refusal(error, uri) from None
    except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
        raise CalibrantError(
            "access_denied",
            f"there are no credentials for {uri}; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
        ) from None
    except exceptions.ParamValidationError:
        raise SpecError("invalid_source", f"{uri} is not a valid S3 address") from None
    except exceptions.BotoCoreError as error:
        raise _outage(error, uri) from None


def _refusal(error: exceptions.ClientError, uri: str) -> CalibrantError:
    status, code = status_of(error), error.response.get("Error", {}).get("Code", "")
    if code == "NoSuchBucket":
        return CalibrantError(
            "bucket_not_found", f"the bucket of {uri} does not exist; create it, or correct its name"
        )
    if status >= 500 or status in (408, 429) or code in _WORTH_RETRYING:
        return _outage(f"it answered {status} {code}", uri)
    if status == 404:
        return not_found(uri)
    if status == 412:
        return source_changed(uri)
    if status in (401, 403):
        return CalibrantError(
            "access_denied",
            f"S3 denied access to {uri} ({code}); check the credentials and the bucket's policy",
        )
    return CalibrantError("store_error", f"S3 refused a request for {uri}: {error}")


def _outage(cause: object, uri: str) -> TransientError:
    return TransientError("store_unavailable", f"S3 is not available for {uri}: {cause}")
