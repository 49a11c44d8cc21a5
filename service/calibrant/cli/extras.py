"""Importing the parts that the base install leaves out."""

import importlib
from types import ModuleType

from calibrant.errors import CalibrantError

_EXTRAS = {"serve": "api", "worker": "cpu", "gc": "api", "check": "cpu"}


def load(module: str) -> ModuleType:
    """Import the API or the workers, which the core knows only by name."""
    return importlib.import_module(module)


def missing_extra(command: str, module: str | None) -> CalibrantError:
    extra = _EXTRAS.get(command, "local")
    others = {
        "api": " ([local] adds workers)",
        "cpu": " (or, with a GPU, [gpu] in its place)",
        "local": " (or, with a GPU, [local-gpu] in its place)",
    }[extra]
    return CalibrantError(
        "missing_dependency",
        f"`calibrant {command}` needs {module or 'a package'}, which is not installed; "
        f"install it with: pip install 'calibrant[{extra}]'{others}",
    )
