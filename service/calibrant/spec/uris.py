"""The places a job reads from, and which of them it may read.

s3://bucket/key                      an object, a prefix or a glob
store://key                          the same, in Calibrant's own store
store://uploads/<sha256>/<name>      an uploaded file; the name gives its format
store://uploads/<sha256>/<name>/     an uploaded folder: a listing of uploaded files
hf://org/repo@revision/path          a file or a folder on the Hugging Face Hub
job://<id>                           an earlier job's model
job://<name>@<alias>                 the same, until admission has looked the id up
/path                                a local file, folder or glob
"""

import re
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote

from calibrant.errors import SpecError
from calibrant.spec.job_ids import JOB_ID
from calibrant.system.paths import stays_inside

if TYPE_CHECKING:
    from calibrant.system.settings import Settings

S3, STORE, JOB, HUB = "s3://", "store://", "job://", "hf://"
UPLOADS = "uploads/"

_UPLOAD = re.compile(rf"{STORE}{UPLOADS}([0-9a-f]{{64}})(?:/(.*))?")
_HUB = re.compile(rf"{HUB}(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w.%-]*))?(?:/(.*))?", re.ASCII)
_MAX_S3_BYTES = 1024
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{1,254}")


class UploadAddress(NamedTuple):
    sha256: str
    name: str

    @property
    def key(self) -> str:
        return UPLOADS + self.sha256

    @property
    def uri(self) -> str:
        return f"{STORE}{self.key}/{self.name}"

    @property
    def is_folder(self) -> bool:
        return self.name.endswith("/")


class HubAddress(NamedTuple):
    repository: str
    revision: str
    path: str

    @property
    def uri(self) -> str:
        return f"{HUB}{self.repository}@{self.revision}/{self.path}"


def parse_hub(uri: str) -> HubAddress | None:
    match = _HUB.fullmatch(uri)
    return HubAddress(match[1], unquote(match[2] or "main"), match[3] or "") if match else None


def parse_upload(uri: str) -> UploadAddress | None:
    match = _UPLOAD.fullmatch(uri)
    return UploadAddress(match[1], match[2] or match[1]) if match else None


def names_alias(uri: str) -> bool:
    return bool(re.fullmatch(rf"{JOB}[^/@]+@[^/@]+", uri))


def is_local(uri: str) -> bool:
    return not re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", uri)


def check_form(uri: str) -> None:
    """Refuse what can be no source on any server."""
    if is_local(uri):
        if "\0" in uri:
            raise SpecError("invalid_source", f"{uri[:200]!r} is not a file name")
        return
    scheme, _, rest = uri.partition("://")
    if uri.startswith(JOB):
        well_formed = bool(JOB_ID.fullmatch(rest)) or names_alias(uri)
    elif uri.startswith(S3):
        bucket, *parts = rest.split("/")
        # A key may hold nearly anything, but some services resolve dots, which could leave an allowed prefix.
        climbs = any(piece.strip() in (".", "..") for part in parts for piece in part.split("\\"))
        well_formed = bool(_BUCKET.fullmatch(bucket)) and not climbs and len(rest.encode()) <= _MAX_S3_BYTES
    elif uri.startswith(HUB):
        if not (address := parse_hub(uri)):
            raise SpecError("invalid_source", f"{uri[:200]!r} is not of the form hf://org/repo@revision/path")
        well_formed = stays_inside(f"{address.revision}/{address.path}".removesuffix("/"))
    elif uri.startswith(STORE):
        well_formed = stays_inside(rest.removesuffix("/"))
    else:
        # Only the scheme is repeated, since such an address may hold a password or a signature.
        raise SpecError(
            "invalid_source",
            f"{scheme[:20]}:// addresses cannot be read; use s3://bucket/key, hf://org/repo/path, "
            "or a local path with `calibrant run` or `calibrant submit`",
        )
    if not well_formed:
        raise SpecError(
            "invalid_source", f'{uri[:200]!r} is not a valid address: it has an empty, ".", ".." or odd part'
        )


def check_allowed(uri: str, settings: "Settings") -> None:
    check_form(uri)
    if settings.allow_local_paths or uri.startswith((STORE, JOB)):
        return
    if is_local(uri):
        raise SpecError(
            "source_not_allowed",
            f"{uri[:200]!r} is a local path, and the server's own files cannot be read; "
            "upload it with `calibrant submit` or POST /v1/uploads, or use an s3:// address",
        )
    allowed = _allowed_prefixes(settings)
    place = f"{HUB}{address.repository}/{address.path}" if (address := parse_hub(uri)) else uri
    if not any(f"{place}/".startswith(prefix) for prefix in allowed):
        raise SpecError(
            "source_not_allowed",
            f"{uri} is outside the sources that this server may read "
            f"({', '.join(allowed) or 'uploads only'}); "
            "the operator can add it to CALIBRANT_ALLOWED_SOURCES",
        )


def _allowed_prefixes(settings: "Settings") -> list[str]:
    """Each ends with a slash, so that s3://data does not allow s3://data-private."""
    if settings.allowed_sources:
        return [prefix if prefix.endswith("/") else f"{prefix}/" for prefix in settings.allowed_sources]
    store = settings.store_url or ""
    return [f"{S3}{store.removeprefix(S3).partition('/')[0]}/"] if store.startswith(S3) else []
