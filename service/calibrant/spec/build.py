"""Which engines to build, and how."""

from typing import Any

from pydantic import model_validator

from calibrant.record import Options
from calibrant.targets import Precision, Runtime, parse_gpu


class Target(Options):
    """One engine. What is left out is the job's own setting."""

    gpu: str
    precision: Precision | None = None
    runtime: Runtime | None = None
    version: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        # YAML reads 8.6 as a number.
        return {"gpu": str(value)} if isinstance(value, str | int | float) else value

    @property
    def capability(self) -> int:
        return parse_gpu(self.gpu)


class BuilderOptions(Options):
    pass
