"""Opening a plan that came from elsewhere, and saying what to fetch if it is for another machine."""

from calibrant.errors import CalibrantError
from calibrant.hardware.targets import Runtime, version_numbers
from calibrant.runtime.device import Device, DeviceMemory
from calibrant.runtime.library import RuntimeLibrary, usable_runtimes
from calibrant.runtime.runner import EngineRunner, UnloadableError

_RTX_PLAN = b"vtrt"


def runtime_for(plan: bytes) -> Runtime:
    """The plan's own or, if only the other is here, that one, whose refusal then says what to fetch."""
    own: Runtime = "tensorrt-rtx" if plan.startswith(_RTX_PLAN) else "tensorrt"
    return own if own in (usable := usable_runtimes()) or not usable else usable[0]


def open_plan(library: RuntimeLibrary, plan: bytes, memory: DeviceMemory) -> EngineRunner:
    try:
        return EngineRunner(library, plan, memory)
    except UnloadableError as error:
        raise CalibrantError(
            "wrong_engine",
            f"on this {memory.device}, {error}. An engine loads only on its own kind of GPU and its own "
            "version of the runtime. Fetch the one that fits: "
            f"calibrant download NAME@ALIAS {flags_for('--gpu', memory.device, library)}",
        ) from None


def flags_for(gpu_flag: str, device: Device, library: RuntimeLibrary) -> str:
    version = ".".join(map(str, version_numbers(library.version)))
    return f"{gpu_flag} {device.target} --runtime {library.runtime} --version {version}"
