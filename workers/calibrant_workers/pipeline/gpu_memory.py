"""Running a step again on the CPU when the GPU's memory does not suffice."""

import gc
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from calibrant.errors import CalibrantError
from calibrant_workers.pipeline.task import Task

Result = TypeVar("Result")


def within_gpu_memory(task: Task, run: Callable[[Task], Result]) -> Result:
    # Only a calibrating worker has ONNX Runtime loaded.
    from calibrant_workers.inference.device import choose_device
    from calibrant_workers.inference.providers import release_collector

    try:
        return run(task)
    except Exception as error:
        if choose_device(task.settings) != "cuda" or not _is_out_of_memory(error):
            raise
    release_collector()
    gc.collect()
    task.log("the GPU has too little memory for this step, which runs on the CPU instead")
    return run(replace(task, settings=task.settings.replace(device="cpu")))


def _is_out_of_memory(error: Exception) -> bool:
    from calibrant_workers.inference.collector import BatchTooLargeError, explain_failure

    if isinstance(error, CalibrantError):
        return error.code == "out_of_memory"
    return isinstance(error, MemoryError | BatchTooLargeError) or isinstance(
        explain_failure(error), BatchTooLargeError
    )
