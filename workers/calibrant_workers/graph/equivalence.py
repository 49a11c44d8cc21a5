"""Checking that a converted model still computes what the original did."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calibrant.errors import CalibrantError
from calibrant.spec.shapes import Profile
from calibrant_workers.arrays import Arrays
from calibrant_workers.graph.runtime import RuntimeRefusalError, run_once
from calibrant_workers.signature import TensorSpec

# Rounding alone stays far above these; a changed meaning falls far below.
_LEAST_SQNR_DB = {2: 30.0, 4: 50.0, 8: 50.0}
_MOST_CHANGED_SHARE = 0.02
_PERFECT_DB = 200.0
_UNKNOWN_SIZE = 32


def compare_outputs(original: Path, converted: Path, outputs: Sequence[TensorSpec], feeds: Arrays) -> float:
    """Return the worst float output's signal-to-noise ratio in dB, or refuse the conversion.

    Raises RuntimeRefusalError if the original does not run on `feeds`, so that nothing can be said.
    """
    expected = run_once(original, feeds)
    try:
        actual = run_once(converted, feeds)
    except RuntimeRefusalError as error:
        raise _changed(f"it no longer runs: {error}") from error
    worst = _PERFECT_DB
    for output, before, after in zip(outputs, expected, actual, strict=True):
        if before.shape != after.shape:
            raise _changed(f'output "{output.name}" went from {list(before.shape)} to {list(after.shape)}')
        if before.dtype.kind != "f":
            if np.count_nonzero(before != after) > _MOST_CHANGED_SHARE * before.size:
                raise _changed(f'output "{output.name}" has other values')
        elif (sqnr := _sqnr_db(before, after)) >= _LEAST_SQNR_DB[before.itemsize]:
            worst = min(worst, sqnr)
        else:
            raise _changed(f'output "{output.name}" is only {sqnr:.1f} dB from the original')
    return worst


def made_up_feeds(inputs: list[TensorSpec], profile: Profile) -> Arrays:
    """Stand in for data, for this comparison only."""
    random = np.random.default_rng(0)
    feeds = {}
    for tensor in inputs:
        bounds = profile.get(tensor.name)
        shape = [
            size if isinstance(size, int) else _UNKNOWN_SIZE if axis else 1
            for axis, size in enumerate(tensor.shape or ())
        ]
        if bounds and tensor.is_shape:
            values = np.reshape(bounds.min, shape)
        elif np.dtype(tensor.dtype).kind == "f":
            values = random.standard_normal(bounds.min if bounds else shape)
        else:
            values = random.integers(0, 128 if "int8" in tensor.dtype else 2, bounds.min if bounds else shape)
        feeds[tensor.name] = np.asarray(values, tensor.dtype)
    return feeds


def _sqnr_db(before: NDArray[Any], after: NDArray[Any]) -> float:
    finite = np.isfinite(before)
    signal, other = before[finite].astype(np.float64), after[finite].astype(np.float64)
    with np.errstate(all="ignore"):
        noise = np.square(signal - other).sum()
        return float(10 * np.log10(np.square(signal).sum() / noise)) if noise else _PERFECT_DB


def _changed(cause: str) -> CalibrantError:
    return CalibrantError(
        "opset_conversion",
        f"converting the model's opset changed its results: {cause}; export it again at opset 19 or 20",
    )
