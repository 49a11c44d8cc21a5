"""One of NVIDIA's two runtimes, loaded, with its logger and plugins."""

import ctypes
import functools
import importlib
import re
import sys
from collections.abc import Callable, Container, Iterable, Sequence
from pathlib import Path
from typing import Any

from calibrant.errors import CalibrantError
from calibrant.hardware.targets import RUNTIME_NAMES, Runtime, is_weakly_typed
from calibrant_workers.engines.kernels import LOG_MARK

_MODULES: dict[Runtime, str] = {"tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt_rtx"}

# TensorRT keeps the first logger that it is given for the life of the process.
_loggers: dict[object, Any] = {}
_registered_plugins: set[Path] = set()


class Library:
    """Collects what TensorRT logs from now until another Library is made."""

    def __init__(self, runtime: Runtime, on_message: Callable[[], None] = lambda: None) -> None:
        self.runtime = runtime
        self.trt = _import(runtime)
        self.version: str = self.trt.__version__
        self.is_weakly_typed = is_weakly_typed(runtime, self.version)
        self.log: list[str] = []
        self.errors: list[str] = []
        self.kernel_lines: list[str] = []  # Only TensorRT-RTX logs them.
        self._on_message = on_message
        if self.trt not in _loggers:
            _loggers[self.trt] = _new_logger(self.trt)
        self.logger = _loggers[self.trt]
        self.logger.receive = self._receive

    def __str__(self) -> str:
        return f"{RUNTIME_NAMES[self.runtime]} {self.version}"

    @functools.cached_property
    def builder(self) -> Any:
        """Making one takes seconds, so a target's builds share it."""
        return self.trt.Builder(self.logger)

    def failure(self, code: str, what: str) -> CalibrantError:
        """Return an error that quotes TensorRT's own first complaints."""
        complaints = gist(self.errors)
        return CalibrantError(code, f"{self} {what}: {complaints or 'it gave no reason'}")

    def load_plugins(self, names: Sequence[str], folder: Path | None) -> None:
        """Load NVIDIA's own plugins, and those of the operator's libraries that the job names."""
        self.trt.init_libnvinfer_plugins(self.logger, "")
        installed = {path.name: path.resolve() for path in folder.glob("*")} if folder else {}
        for name in names:
            if name not in installed:
                raise CalibrantError(
                    "plugin_unavailable",
                    f'the plugin "{name}" is not in this worker\'s CALIBRANT_PLUGIN_DIR, which holds '
                    f"{', '.join(sorted(installed)) or 'nothing'}",
                )
            if installed[name] not in _registered_plugins:
                self._load_plugin(installed[name])
                _registered_plugins.add(installed[name])

    def _load_plugin(self, path: Path) -> None:
        try:
            plugin = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise CalibrantError("plugin_unavailable", f"a plugin does not load: {error}") from None
        # A library without this entry point has registered itself on loading.
        if hasattr(plugin, "setLoggerFinder") and not self.trt.get_plugin_registry().load_library(str(path)):
            raise self.failure("plugin_unavailable", f'refused the plugin "{path.name}"')

    def _receive(self, severity: str, message: str) -> None:
        self._on_message()
        self.kernel_lines += [line for line in message.split("\n") if LOG_MARK in line]
        if severity == "VERBOSE":
            return
        self.log.append(f"[{severity}] {message}")
        if severity in ("ERROR", "INTERNAL_ERROR"):
            self.errors.append(message)
        if severity != "INFO":
            # If TensorRT aborts, only what reached the supervisor is left of the log.
            print(self.log[-1], file=sys.stderr, flush=True)


def gist(messages: Iterable[str]) -> str:
    """Join the first few, without the places in NVIDIA's source that they name. The log has them whole."""
    lines = (re.sub(r" ?In \w+ at /\S+?:\d+", "", line) for text in messages for line in text.splitlines())
    telling = [line.strip() for line in lines if line.strip()]
    return "; ".join(list(dict.fromkeys(telling))[:2])[:1500]


def name_in_model(name: str, names: Container[str]) -> str:
    """The parser puts two underscores before the name of an input that is also an output."""
    return name if name in names else name.removeprefix("__")


def _import(runtime: Runtime) -> Any:
    try:
        return importlib.import_module(_MODULES[runtime])
    except (ImportError, OSError) as error:
        message = f"{RUNTIME_NAMES[runtime]} does not load on this worker: {error}"
        raise CalibrantError("unusable_worker", message) from None


def _new_logger(trt: Any) -> Any:
    class Logger(trt.ILogger):  # type: ignore[misc]
        receive: Callable[[str, str], None]

        def log(self, severity: Any, message: str) -> None:
            self.receive(severity.name, message)

    return Logger()
