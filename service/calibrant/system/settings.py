"""Operator settings, read from CALIBRANT_* environment variables."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import quote

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from calibrant.errors import SpecError
from calibrant.hardware.targets import Runtime
from calibrant.system.paths import is_unicode

_PREFIX = "CALIBRANT_"
MIB, GIB = 2**20, 2**30


def _split(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(('["', "[]")):
        return json.loads(value)
    return [part.strip() for part in value.split(",") if part.strip()]


def _folder(path: Path) -> Path:
    try:
        path = path.expanduser().absolute()
    except RuntimeError:
        raise ValueError(
            f"there is no home folder for {path} to be in; set this to a folder's full path"
        ) from None
    if not is_unicode(str(path)):
        raise ValueError("the folder's path is not UTF-8; choose another")
    return path


# Lists are written with commas, or as JSON.
Names = Annotated[list[str], NoDecode, BeforeValidator(_split)]
Secrets = Annotated[list[SecretStr], NoDecode, BeforeValidator(_split)]
Folder = Annotated[Path, AfterValidator(_folder)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=_PREFIX, env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )

    redis_url: str | None = Field(None, repr=False)
    redis_password: SecretStr | None = None  # Saves escaping it in the URL.
    redis_sentinels: Names = []  # With these, the URL's host is the name that they know the primary by.
    redis_sentinel_password: SecretStr | None = None
    store_url: str | None = None
    home: Folder = Path("~/.cache/calibrant")
    default_runtime: Runtime = "tensorrt-rtx"
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    # The client. A server that is given `token` accepts it as one more submit token.
    url: str = "http://127.0.0.1:8000"
    token: SecretStr | None = None

    # Access
    read_tokens: Secrets = []
    submit_tokens: Secrets = []
    tokens_file: Folder | None = None  # Named tokens, with their scopes.
    allowed_hosts: Names = []  # Host headers accepted without tokens, besides loopback.
    allowed_sources: Names = []  # Prefixes such as s3://datasets/; if empty, the store's own bucket.
    allow_local_paths: bool = False  # Set by `run` for its own stack.
    hub_url: str = "https://huggingface.co"  # For hf://, which `allowed_sources` has to name.
    hub_token: SecretStr | None = None
    webhook_hosts: Names = []  # host, host:port or *.domain
    webhook_secret: SecretStr | None = None
    webhook_attempts: int = Field(12, ge=1)
    proxy_downloads: bool = False

    # Limits
    max_body_size: ByteSize = ByteSize(16 * MIB)
    max_upload_size: ByteSize = ByteSize(64 * GIB)
    max_shards: int = Field(100_000, ge=1)
    max_queued_jobs: int = Field(10_000, ge=1)
    max_batch_jobs: int = Field(1000, ge=1)

    # Retention, applied by `calibrant gc`
    keep_jobs_days: float = Field(90, ge=0)
    keep_uploads_days: float = Field(30, ge=0)
    keep_statistics_days: float = Field(30, ge=0)

    # Workers
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: int | None = Field(None, ge=1)
    queues: Names = []  # If empty, every queue that the worker can serve.
    plugin_dir: Folder | None = None  # TensorRT plugin libraries that jobs may name.
    scratch: Folder | None = None  # Working files and the model cache; `home`/scratch if unset.
    cache_size: ByteSize = ByteSize(10 * GIB)
    child_memory_limit: ByteSize | None = None
    stage_package: str = "calibrant_workers.pipeline.stages"

    # Faults
    lease_seconds: float = Field(15, gt=0)
    stall_seconds: float = Field(900, gt=0)  # With no sign of progress for this long, a task has hung.
    build_stall_seconds: float = Field(3600, gt=0)
    max_attempts: int = Field(3, ge=1)  # For a task that crashes, hangs or runs out of memory.
    max_interruptions: int = Field(6, ge=1)  # For a task that loses its worker or fills a disk.
    retry_seconds: float = Field(1, ge=0)  # The first pause before another attempt; it doubles.

    @classmethod
    def load(cls) -> Self:
        """Read the environment, naming any variable that is wrong."""
        try:
            settings = cls()
        except ValidationError as error:
            faults = (f"{_PREFIX}{str(fault['loc'][0]).upper()}: {fault['msg']}" for fault in error.errors())
            raise SpecError("invalid_setting", "; ".join(faults).replace("Value error, ", "")) from None
        if settings.redis_sentinels and not settings.redis_url:
            raise SpecError(
                "invalid_setting", "with Sentinel, name the primary: CALIBRANT_REDIS_URL=redis://mymaster/0"
            )
        return settings

    @property
    def scratch_root(self) -> Path:
        return self.scratch or self.home / "scratch"

    @property
    def tick_seconds(self) -> float:
        """How often leases are renewed and checked."""
        return min(1, self.lease_seconds / 5)

    def require_redis_url(self) -> str:
        """Return the URL with the password in it."""
        if self.redis_url is None:
            raise SpecError(
                "invalid_setting",
                "there is no Redis to use; set CALIBRANT_REDIS_URL, or start `calibrant serve` here first",
            )
        if self.redis_password is None:
            return self.redis_url
        scheme, _, rest = self.redis_url.partition("://")
        credentials, _, address = rest.rpartition("@")
        password = quote(self.redis_password.get_secret_value(), safe="")
        return f"{scheme}://{credentials.partition(':')[0]}:{password}@{address}"

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def environment(self) -> dict[str, str]:
        """Return the variables that give another process these settings."""
        return {_PREFIX + name.upper(): _as_text(value) for name, value in self}


def _as_text(value: object) -> str:
    if isinstance(value, list):
        return json.dumps([_as_text(item) for item in value])
    if isinstance(value, SecretStr):
        return value.get_secret_value()
    return "" if value is None else str(value)
