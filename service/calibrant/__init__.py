"""Calibrant: checked, reduced-precision TensorRT engines from an ONNX model and sample data."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from calibrant.client import ApiError, Client, JobFailedError, JobHandle, WaitTimeoutError
    from calibrant.errors import CalibrantError, SpecError
    from calibrant.manifest import Manifest
    from calibrant.spec import JobSpec
    from calibrant.spec.files import load_spec

__version__ = "0.1.0"
__all__ = [
    "ApiError",
    "CalibrantError",
    "Client",
    "JobFailedError",
    "JobHandle",
    "JobSpec",
    "Manifest",
    "SpecError",
    "WaitTimeoutError",
    "load_spec",
]

_MODULES = {
    "CalibrantError": "errors",
    "SpecError": "errors",
    "Manifest": "manifest",
    "JobSpec": "spec",
    "load_spec": "spec.files",
}


def __getattr__(name: str) -> Any:
    # Imported on first use: every worker and command imports this package, and few of them need httpx.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES.get(name, 'client')}"), name)
