"""Loops that are compiled for the CPU, and release the GIL."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """Numba caches beside the source or else in the user's cache folder; with neither, compile each time."""
    try:
        return cast(Function, numba.njit(function, nogil=True, cache=True))
    except RuntimeError:
        return cast(Function, numba.njit(function, nogil=True))
