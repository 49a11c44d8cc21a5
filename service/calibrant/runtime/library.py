"""One of NVIDIA's two runtimes, loaded, with its logger and plugins."""

import ctypes
import importlib
import importlib.util
import logging
import re
import sys
from collections.abc import Callable, Container, Iterable
from pathlib import Path
from typing import Any

from calibrant.errors import CalibrantError
from calibrant.hardware.targets import RUNTIME_NAMES, Runtime, is_weakly_typed

_MODULES: dict[Runtime, str] = {"tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt_rtx"}
_LEVELS = {"INTERNAL_ERROR": logging.ERROR, "ERROR": logging.ERROR, "WARNING": logging.WARNING}

# TensorRT keeps the first logger that it is given for the life of the process.
_loggers: dict[object, Any] = {}
_registered_plugins: set[Path] = set()
_log = logging.getLogger(__name__)


class RuntimeLibrary:
    """TensorRT's messages go to the one that was made last."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.trt = self._import()
        self.version: str = self.trt.__version__
        self.is_weakly_typed = is_weakly_typed(runtime, self.version)
        if self.trt not in _loggers:
            _loggers[self.trt] = _new_logger(self.trt)
        self.logger = _loggers[self.trt]
        self.logger.receive = self._receive
        self.errors: list[str] = self.logger.errors
        self.errors.clear()

    def __str__(self) -> str:
        return f"{RUNTIME_NAMES[self.runtime]} {self.version}"

    def failure(self, code: str, what: str) -> CalibrantError:
        """Return an error that quotes TensorRT's own first complaints since the last such error."""
        complaints = gist(self.errors)
        self.errors.clear()
        return CalibrantError(code, f"{self} {what}: {complaints or 'it gave no reason'}")

    def register_plugins(self, paths: Iterable[Path]) -> None:
        """NVIDIA's own, and those of these libraries."""
        self.trt.init_libnvinfer_plugins(self.logger, "")
        for path in (each.resolve() for each in paths):
            if path not in _registered_plugins:
                self._load_plugin(path)
                _registered_plugins.add(path)

    def _load_plugin(self, path: Path) -> None:
        try:
            plugin = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise CalibrantError("plugin_unavailable", f"a plugin does not load: {error}") from None
        # A library without this entry point has registered itself on loading.
        if hasattr(plugin, "setLoggerFinder") and not self.trt.get_plugin_registry().load_library(str(path)):
            raise self.failure("plugin_unavailable", f'refused the plugin "{path.name}"')

    def _import(self) -> Any:
        try:
            return importlib.import_module(_MODULES[self.runtime])
        except (ImportError, OSError) as error:
            raise self._unloadable(f"{RUNTIME_NAMES[self.runtime]} does not load here: {error}") from None

    def _unloadable(self, cause: str) -> CalibrantError:
        return CalibrantError("missing_dependency", f"{cause}; install it with: pip install {self.runtime}")

    def _receive(self, severity: str, message: str) -> None:
        _log.log(_LEVELS.get(severity, logging.DEBUG), "%s", message)


def usable_runtimes() -> list[Runtime]:
    """Those that are installed, the classic one first. They cannot share a process, so one in use decides."""
    in_use = [runtime for runtime, module in _MODULES.items() if module in sys.modules]
    return in_use or [runtime for runtime, module in _MODULES.items() if importlib.util.find_spec(module)]


def gist(messages: Iterable[str]) -> str:
    """Join the first few, without the places in NVIDIA's source that they name. The log has them whole."""
    lines = (re.sub(r" ?In \w+ at /\S+?:\d+", "", line) for text in messages for line in text.splitlines())
    telling = [line.strip() for line in lines if line.strip()]
    return "; ".join(list(dict.fromkeys(telling))[:2])[:1500]


def _new_logger(trt: Any) -> Any:
    class Logger(trt.ILogger):  # type: ignore[misc]
        receive: Callable[[str, str], None]
        errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if _LEVELS.get(severity.name) == logging.ERROR:
                self.errors.append(message)
            self.receive(severity.name, message)

    return Logger()


def name_in_model(name: str, outputs: Container[str]) -> str:
    """The parser puts two underscores before the name of an input that is also an output."""
    return bare if (bare := name.removeprefix("__")) in outputs else name
