"""Loading on first use what a library imports at once and Calibrant never calls."""

import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import LazyLoader

# For arithmetic on symbolic sizes. SymPy is a third of a child's start, and half where it has no bytecode.
_LAZY = ("sympy", "onnx_ir._symbolic_shapes")


class _LazyFinder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _LAZY else None
        if spec and spec.loader:
            spec.loader = LazyLoader(spec.loader)
        return spec


def import_lazily() -> None:
    sys.meta_path.insert(0, _LazyFinder())
