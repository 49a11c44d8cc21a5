"""A model's name, which is also a folder in the store and a part of URLs, and the names of its aliases."""

import re
import unicodedata
from pathlib import PurePosixPath

from calibrant.errors import SpecError
from calibrant.spec.job_ids import ISSUED_JOB_ID

DEFAULT_ALIAS = "production"
_MAX_BYTES = 128
_SAYS_NOTHING = re.compile(r"model|onnx|[0-9a-f]{40,}|snapshots|uploads")


def tidy_name(text: str) -> str:
    name = re.sub(r"[^\w.+-]+", "-", unicodedata.normalize("NFC", text)).lstrip(".+-")
    return name.encode()[:_MAX_BYTES].decode(errors="ignore").rstrip(".-")


def check_name(text: str) -> str:
    name = unicodedata.normalize("NFC", text)
    if not name or name != tidy_name(name):
        raise ValueError(
            f"a name has up to {_MAX_BYTES} letters, digits, dots, dashes and underscores, "
            f'and starts and ends with a letter or a digit; try "{tidy_name(name) or "model"}"'
        )
    return name


def name_from_location(location: str) -> str:
    """Name a model after its file, or after its folder when the file is just model.onnx."""
    location = re.sub(r"^(hf://[^/]+/[^/@]+)(@[^/]*)?/?", r"\1/", location)
    path = PurePosixPath(location.rpartition("://")[2].replace("\\", "/"))
    own = path.name if location.endswith("/") else path.stem
    names = (tidy_name(part) for part in (own, *reversed(path.parent.parts[-2:])))
    return next((name for name in names if name and not _SAYS_NOTHING.fullmatch(name)), "model")


def check_alias(text: str) -> str:
    """Case is ignored, so that Production and production cannot name two jobs."""
    alias = text.strip().lower()
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,63}", alias) or ISSUED_JOB_ID.fullmatch(alias):
        raise SpecError(
            "invalid_alias",
            f"{text[:80]!r} is not an alias; use a word such as production, of up to 64 letters, digits, "
            "dots, dashes and underscores, and unlike a job's id",
        )
    return alias


def split_reference(reference: str, alias: str | None, job: str | None) -> tuple[str, str | None, str | None]:
    """Return the name, and the alias or the job, whether that follows an @ or is given apart."""
    name, at, chosen = reference.partition("@")
    if bool(at) + (alias is not None) + (job is not None) > 1:
        raise SpecError("invalid_arguments", "give one alias or one job, not several")
    if at:
        alias, job = (None, chosen) if ISSUED_JOB_ID.fullmatch(chosen) else (chosen, None)
    if job is not None and not (job := job.strip().removeprefix("job://")):
        raise SpecError("invalid_arguments", "the job's id is empty")
    return name, None if alias is None else check_alias(alias), job
