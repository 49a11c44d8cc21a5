"""Warnings about engines that build but may disappoint."""

from calibrant.record import Problem
from calibrant.spec.engines import EngineRequest


def advice(request: EngineRequest) -> list[Problem]:
    warnings = []
    if request.capability == 70 and request.precision == "int8":
        message = (
            "a V100 has no INT8 tensor cores, so FP16 is likely as fast and is more accurate; "
            "try the target {gpu: v100, precision: fp16}"
        )
        warnings.append(Problem(code="v100_int8", message=message))
    if request.capability == 75 and request.runtime == "tensorrt-rtx":
        unlisted = "INT8 on Turing (T4, RTX 20)" if request.precision == "int8" else "the T4"
        if request.precision == "int8" or "t4" in request.gpu.lower():
            message = (
                f"NVIDIA does not list {unlisted} as supported by TensorRT-RTX; the engine builds, "
                "but check it on that GPU or use runtime: tensorrt"
            )
            warnings.append(Problem(code="rtx_turing_unlisted", message=message))
    return warnings
