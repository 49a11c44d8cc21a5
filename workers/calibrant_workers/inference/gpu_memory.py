"""Running a step again on the CPU when the GPU's memory does not suffice."""

import gc
from collections.abc import Callable
from typing import TypeVar

from calibrant.errors import CalibrantError
from calibrant.system.settings import Settings
from calibrant_workers.inference.collector import BatchTooLargeError, explain_failure
from calibrant_workers.inference.device import choose_device
from calibrant_workers.inference.providers import release_collector

Result = TypeVar("Result")


def within_gpu_memory(
    run: Callable[[Settings], Result], settings: Settings, log: Callable[[str], None]
) -> Result:
    try:
        return run(settings)
    except Exception as error:
        if choose_device(settings) != "cuda" or not _is_out_of_memory(error):
            raise
    release_collector()
    gc.collect()
    log("the GPU has too little memory for this step, which runs on the CPU instead")
    return run(settings.replace(device="cpu"))


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, CalibrantError):
        return error.code == "out_of_memory"
    return isinstance(error, MemoryError | BatchTooLargeError) or isinstance(
        explain_failure(error), BatchTooLargeError
    )
