"""Arrays that lie on the host, as NumPy's, or on a GPU, as CuPy's. `xp` is either library.

CuPy imports much of SciPy when it first meets a NumPy function, or a scalar in an operator that is not in
place. So the default job calls `xp`'s functions there.
"""

import math
import sys
from types import ModuleType
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]  # By a tensor's name.


def library_of(array: Any) -> ModuleType:
    return np if isinstance(array, np.ndarray | np.generic) else sys.modules["cupy"]


def on_host(array: Any) -> NDArray[Any]:
    return np.asarray(array if library_of(array) is np else array.get())


def reduced(array: Any, how: Literal["min", "max", "sum"], keep: int | None = None) -> NDArray[Any]:
    """Over all axes but `keep`. A GPU is quick only where there are many results, so the host finishes."""
    if keep is None and library_of(array) is np:
        return np.asarray(getattr(array, how)())
    if keep is None:
        return reduced(on_host(getattr(array.reshape(-1, *array.shape[-1:] or [1]), how)(1)), how)
    axis = keep % array.ndim
    blocks = array.reshape(-1, array.shape[axis], math.prod(array.shape[axis + 1 :]))
    partly = on_host(getattr(blocks, how)(2 if blocks.shape[2] > 1 else 0, keepdims=True))
    return np.asarray(getattr(partly, how)((0, 2)))
