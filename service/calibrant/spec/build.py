"""Which engines to build, and how."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from calibrant.errors import SpecError
from calibrant.hardware.gpu_names import parse_gpu
from calibrant.hardware.targets import (
    FIRST_CAPABILITY,
    Runtime,
    WantedPrecision,
    incompatibility,
    is_weakly_typed,
)
from calibrant.record import Options

TacticSource = Literal["cublas", "cublas_lt", "cudnn", "edge_mask_convolutions", "jit_convolutions"]
# For a precision that not every target has, the error's code and some GPUs that do.
_NEWER = {"fp8": ("fp8_unsupported", "RTX 40, L4, H100"), "int4": ("int4_unsupported", "RTX 30, A10, A100")}


def _as_text(value: Any) -> Any:
    # YAML reads 8.6 and 10.4 as numbers.
    return str(value) if isinstance(value, int | float) and not isinstance(value, bool) else value


def _as_version(value: Any) -> Any:
    text = _as_text(value)
    if not isinstance(text, str):
        return text
    if not (found := re.fullmatch(r"v?(\d{1,4}(?:\.\d{1,4}){0,3})(?:\.[x*]|\.post\d+)?", text.strip())):
        raise ValueError(
            f'"{text}" is not a version; write one to four numbers, as in "10.4" or "11.4.0.106"'
        )
    return ".".join(str(int(part)) for part in found[1].split("."))


Version = Annotated[str, BeforeValidator(_as_version)]
PluginName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.+-]*$", max_length=200)]


class Target(Options):
    """One engine. What is left out is the job's own setting."""

    gpu: Annotated[str, BeforeValidator(_as_text)]
    precision: WantedPrecision | None = None
    runtime: Runtime | None = None
    version: Version | None = Field(None, description="Only a worker with this version of the runtime builds")

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"gpu": value} if isinstance(value, str | int | float) else value

    @field_validator("gpu")
    @classmethod
    def _known_gpu(cls, name: str) -> str:
        parse_gpu(name)
        return name.strip()

    @property
    def capability(self) -> int:
        return parse_gpu(self.gpu)


class BuilderOptions(Options):
    """What is left out is TensorRT's own default."""

    workspace_mib: int | None = Field(
        None, ge=1, le=1 << 20, description="Scratch memory that a layer may use"
    )
    optimization_level: int | None = Field(None, ge=0, le=5)
    tactic_sources: list[TacticSource] | None = Field(None, description="Exactly the sources to enable")
    hardware_compatibility: Literal["ampere_plus", "same_compute_capability"] | None = None
    plugins: list[PluginName] = Field([], max_length=32, description="Libraries in a worker's plugin folder")
    timing_cache: bool = Field(True, description="Share kernel timings between classic builds")
    execute: bool = Field(True, description="Run and gate an engine where its GPU is present")
    cache_version: Version | None = Field(None, description="The TensorRT that will read calibration.cache")


def check_targets(
    targets: Sequence[Target],
    precision: WantedPrecision | None,
    runtime: Runtime | None,
    builder: BuilderOptions,
) -> None:
    """Refuse what the spec alone shows to be wrong. A GPU that the runtime lacks fails later, and alone."""
    for target in targets:
        label = f'target "{target.gpu}" (sm{target.capability})'
        chosen = target.runtime or runtime
        if (wanted := target.precision or precision) in ("fp8", "int4"):
            code, cards = _NEWER[wanted]
            if target.capability < (first := FIRST_CAPABILITY[wanted]):
                cause = f"{label} has no {wanted.upper()}, which needs sm{first} or later ({cards})"
                raise SpecError(code, f"{cause}; give it precision int8 or fp16")
            if is_weakly_typed(chosen or "tensorrt", target.version):  # No TensorRT-RTX has that version.
                cause = f"{label}: TensorRT 8.6 has no {wanted.upper()}"
                raise SpecError(code, f"{cause}; use int8 or fp16, or 10.4 or later")
        if builder.hardware_compatibility == "ampere_plus" and target.capability < 80:
            raise SpecError(
                "invalid_target",
                f"{label} is older than Ampere, so hardware_compatibility cannot be ampere_plus",
            )
        if (
            target.version
            and chosen
            and (reason := incompatibility(chosen, target.capability, target.version))
        ):
            raise SpecError("invalid_target", f"{label}: {reason}")
