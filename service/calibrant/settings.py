"""Operator settings, read from CALIBRANT_* environment variables."""

from pathlib import Path
from typing import Literal

from pydantic import Field
from pydantic_settings import BaseSettings, SettingsConfigDict

from calibrant.targets import Runtime


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="CALIBRANT_", env_ignore_empty=True, frozen=True)

    redis_url: str | None = Field(None, repr=False)
    store_url: str | None = None
    home: Path = Field(default_factory=lambda: Path.home() / ".cache" / "calibrant")
    default_runtime: Runtime = "tensorrt-rtx"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: int | None = Field(None, ge=1)
