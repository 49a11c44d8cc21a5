"""A runtime as a worker has it: with a builder, the build's log and the operator's plugins."""

import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from calibrant.errors import CalibrantError
from calibrant.hardware.targets import Runtime
from calibrant.runtime.library import RuntimeLibrary
from calibrant_workers.engines.kernels import LOG_MARK


class Library(RuntimeLibrary):
    """Collects what TensorRT logs from now until another Library is made."""

    def __init__(self, runtime: Runtime, on_message: Callable[[], None] = lambda: None) -> None:
        self.log: list[str] = []
        self.kernel_lines: list[str] = []  # Only TensorRT-RTX logs them.
        self._on_message = on_message
        super().__init__(runtime)

    @functools.cached_property
    def builder(self) -> Any:
        """Making one takes seconds, so a target's builds share it."""
        return self.trt.Builder(self.logger)

    def load_plugins(self, names: Sequence[str], folder: Path | None) -> None:
        """Load NVIDIA's own plugins, and those of the operator's libraries that the job names."""
        installed = {path.name: path for path in folder.glob("*")} if folder else {}
        for name in names:
            if name not in installed:
                raise CalibrantError(
                    "plugin_unavailable",
                    f'the plugin "{name}" is not in this machine\'s CALIBRANT_PLUGIN_DIR, which holds '
                    f"{', '.join(sorted(installed)) or 'nothing'}",
                )
        self.register_plugins(installed[name] for name in names)

    def _unloadable(self, cause: str) -> CalibrantError:
        return CalibrantError("unusable_worker", cause)

    def _receive(self, severity: str, message: str) -> None:
        self._on_message()
        self.kernel_lines += [line for line in message.split("\n") if LOG_MARK in line]
        if severity == "VERBOSE":
            return
        self.log.append(f"[{severity}] {message}")
        if severity != "INFO":
            # If TensorRT aborts, only what reached the supervisor is left of the log.
            print(self.log[-1], file=sys.stderr, flush=True)
