"""Which runtime can build for which GPU, and the queue on which each build waits."""

import re
from typing import Literal

Runtime = Literal["tensorrt", "tensorrt-rtx"]
Precision = Literal["int8", "fp8", "int4", "fp16", "fp32"]
WantedPrecision = Literal["int8", "fp8", "int4", "fp16", "fp32", "auto"]  # Only a spec has `auto`.

RUNTIME_NAMES: dict[Runtime, str] = {"tensorrt": "TensorRT", "tensorrt-rtx": "TensorRT-RTX"}
BUILD_QUEUE = "build"  # Every build queue's name starts with this and a dot.
QUANTIZED: frozenset[Precision] = frozenset({"int8", "fp8", "int4"})
# For the precisions that not every GPU has, the first compute capability that does.
FIRST_CAPABILITY: dict[Precision, int] = {"fp8": 89, "int4": 80}
FIRST_SHARED_PLANS = (10, 9)  # The classic TensorRT from which a plan can serve a whole compute capability.

_RTX_CAPABILITIES = (75, 80, 86, 89, 120, 121)
_FIRST_CLASSIC = {100: (10, 8), 103: (10, 13), 110: (10, 13), 120: (10, 8), 121: (10, 13)}
_ARCHITECTURES = {"amd64": "x86_64", "x64": "x86_64", "arm64": "aarch64"}


def usual_architecture(name: str) -> str:
    return _ARCHITECTURES.get(name.lower(), name.lower())


def version_numbers(version: str) -> tuple[int, ...]:
    """Return (10, 7, 0) for "10.7.0.post1"."""
    leading = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, leading[0].split("."))) if leading else ()


def is_of_version(version: str | None, wanted: str | None) -> bool:
    """Whether it starts with those numbers."""
    numbers = version_numbers(wanted or "")
    return version_numbers(version or "")[: len(numbers)] == numbers


def is_weakly_typed(runtime: Runtime, version: str | None) -> bool:
    """TensorRT 8.6 chooses each layer's type itself, and has neither FP8 nor INT4."""
    return runtime == "tensorrt" and version_numbers(version or "")[:1] == (8,)


def candidates(precision: WantedPrecision | None, capability: int) -> list[Precision]:
    """None, a spec's default, is INT8 where that is worth having."""
    if precision is None:
        return ["int8", "fp16"]
    if precision != "auto":
        return [precision]
    every: list[Precision] = ["fp8", "int8", "int4", "fp16"]
    return [each for each in every if capability >= FIRST_CAPABILITY.get(each, 0)]


def old_driver(library: str, built_for: str | None, driver: str) -> str | None:
    """Both are CUDA versions. Within one major version, a build runs on any driver."""
    if not built_for or version_numbers(built_for)[:1] <= version_numbers(driver)[:1]:
        return None
    major = version_numbers(built_for)[0]
    wanted = {12: "525 or later", 13: "580 or later"}.get(major, f"one for CUDA {major}")
    return (
        f"this {library} is built for CUDA {major}, but the driver supports only CUDA {driver}; "
        f"upgrade the driver to {wanted}, or install a build for that CUDA"
    )


def build_queue(
    runtime: Runtime, capability: int, version: str | None = None, card: str | None = None
) -> str:
    """TensorRT-RTX builds for any GPU on any machine; classic TensorRT only for the GPU that it runs on."""
    gpu = f"sm{capability}" if runtime == "tensorrt" else None
    return ".".join(part for part in (BUILD_QUEUE, runtime, gpu, version, card) if part)


def is_classic_queue(queue: str) -> bool:
    return queue.startswith(f"{BUILD_QUEUE}.tensorrt.")


def incompatibility(runtime: Runtime, capability: int, version: str | None = None) -> str | None:
    """Say why no worker could ever build for this GPU with this runtime, and what would."""
    numbers = version_numbers(version or "")[:2]
    if runtime == "tensorrt-rtx":
        if capability not in _RTX_CAPABILITIES:
            needed = "a V100 and TensorRT 10.4" if capability == 70 else "that GPU and TensorRT"
            return (
                f"TensorRT-RTX cannot build for sm{capability}; it needs classic TensorRT "
                f"(runtime: tensorrt) on a worker with {needed}"
            )
        if numbers[:1] > (1,):
            return f"there is no TensorRT-RTX {version}; for classic TensorRT set runtime: tensorrt"
        return None
    if not numbers:
        return None
    if capability < 70:
        return f"sm{capability} is too old; the oldest target is v100 (sm70)"
    if numbers != (8, 6)[: len(numbers)] and not (10, 4)[: len(numbers)] <= numbers < (12,):
        return f"TensorRT {version} is not supported; use 8.6, or 10.4 to 11.x"
    if capability == 70 and numbers > (10, 4):
        return f"TensorRT {version} does not support the V100 (sm70); the last version that does is 10.4"
    first = _FIRST_CLASSIC.get(capability)
    if first and numbers < first[: len(numbers)]:
        return f"TensorRT {version} does not support sm{capability}; use {first[0]}.{first[1]} or later"
    return None
