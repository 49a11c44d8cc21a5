"""Where inference runs."""

from functools import cache
from typing import Literal

import onnxruntime

from calibrant.errors import CalibrantError
from calibrant.hardware.packages import ONE_ONNX_RUNTIME
from calibrant.hardware.targets import old_driver
from calibrant.system.settings import Settings

Device = Literal["cpu", "cuda"]
CUDA_PROVIDER = "CUDAExecutionProvider"


def choose_device(settings: Settings) -> Device:
    """Return the device that the settings ask for, or raise if that is CUDA and it cannot be used."""
    if settings.device == "cpu":
        return "cpu"
    obstacle = cuda_obstacle()
    if obstacle and settings.device == "cuda":
        raise cuda_unavailable(obstacle)
    return "cpu" if obstacle else "cuda"


def cuda_unavailable(reason: str) -> CalibrantError:
    return CalibrantError(
        "cuda_unavailable", f"CUDA cannot be used: {reason}. Set CALIBRANT_DEVICE=cpu to calibrate on the CPU"
    )


@cache
def cuda_obstacle() -> str | None:
    """Return why this process cannot use CUDA, or None if nothing stands in the way."""
    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        return f"this ONNX Runtime is built for the CPU alone; {ONE_ONNX_RUNTIME}"
    try:
        import pycuda.driver as cuda
    except ImportError as error:
        return (
            f"pycuda does not load ({error}); it needs NVIDIA's driver, and pip needs the CUDA toolkit "
            "and a C++ compiler to install it with calibrant[gpu] or calibrant[local-gpu]"
        )
    try:
        cuda.init()
        cuda.Device(0)
    except cuda.Error as error:
        return f"the driver offers no GPU ({error})"
    driver = "{}.{}".format(*divmod(cuda.get_driver_version() // 10, 100))
    if stale := old_driver("ONNX Runtime", getattr(onnxruntime, "cuda_version", None), driver):
        return stale
    onnxruntime.preload_dlls()
    return None
