"""Asking a server for the engine that this machine can load."""

import platform
from contextlib import suppress

from calibrant.catalog import ALL_PARTS, ChosenEngine
from calibrant.client import Client
from calibrant.errors import CalibrantError
from calibrant.hardware.targets import Precision, Runtime
from calibrant.runtime.device import Device
from calibrant.runtime.library import RuntimeLibrary, usable_runtimes
from calibrant.runtime.plans import flags_for


def find_published(
    client: Client,
    reference: str,
    device: Device,
    runtime: Runtime | None = None,
    precision: Precision | None = None,
    part: str | None = None,
) -> tuple[RuntimeLibrary, ChosenEngine]:
    """With both runtimes installed, the classic one is taken if the model has an engine for it."""
    *preferred, runtime = [runtime] if runtime else usable_runtimes() or ["tensorrt"]
    for other in preferred:
        with suppress(CalibrantError):
            runtime = client.find_engine(reference, device.target, runtime=other, part=ALL_PARTS).runtime
    library = RuntimeLibrary(runtime)
    system = {"os": platform.system(), "architecture": platform.machine()}
    try:
        return library, client.find_engine(
            reference,
            device.target,
            runtime=runtime,
            version=library.version,
            precision=precision,
            part=part,
            **system,
        )
    except CalibrantError as error:
        if error.code == "no_engine":
            flags = flags_for("--add-target", device, library)
            error.message += f". To build one: calibrant rebuild {reference} {flags} --promote"
        raise
