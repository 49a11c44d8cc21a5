"""A shard's numbers as the model's type, and which samples hold numbers that are no use."""

import re
from typing import Any

import numpy as np

from calibrant_workers.arrays import Array
from calibrant_workers.shards.errors import DamageError, MisfitError

_HUGE_NEGATIVE = -1e4
_FLAGS = {"true": "1", "false": "0"}
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
# Points count only before a decimal comma: a column with 1.200.000 may also hold 1.200.
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,'\s]|\.(?=.*,))\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")


def check_type(name: str, found: np.dtype[Any]) -> None:
    if found.hasobject:
        raise DamageError(f'input "{name}" holds pickled objects, which are never loaded; save plain arrays')
    if found.kind not in "biuf" and found.name != "bfloat16":
        raise MisfitError(f'input "{name}" is of type {found}, not an array of real numbers')


def convert(name: str, array: Array, wanted: np.dtype[Any]) -> Array:
    """Change type and byte order, refusing whatever would change the numbers' meaning."""
    if array.dtype == wanted or not array.size:
        return array.astype(wanted, copy=False)
    lead = f'input "{name}" is {array.dtype.name} but the model takes {wanted.name}'
    if (
        wanted.kind == "f"
        and array.dtype.kind in "iu"
        and array.itemsize <= 2
        and np.ptp(array) not in (0, 1)
    ):
        raise MisfitError(
            f"{lead}; these look like raw pixels or samples, and it is ambiguous how to scale them. "
            "Save them as the floats that the model expects, or give the input an 8-bit type under `inputs`"
        )
    with np.errstate(all="ignore"):
        converted = array.astype(wanted)
        if wanted.kind != "f":
            lost = converted != array
        elif np.can_cast(array.dtype, wanted):
            return converted
        elif array.dtype.kind in "iu":
            lost = converted.astype(array.dtype) != array
        else:
            lost = np.isinf(converted) & np.isfinite(array)
    if not lost.any():
        return converted
    if wanted.kind == "f" and _mask_values(array).all():
        return np.where(lost, np.finfo(wanted).min, converted).astype(wanted)
    raise MisfitError(f"{lead}, which cannot hold its value {array[lost][0]}")


def cell_numbers(cell: Any) -> Array:
    """A Parquet cell may hold a whole vector."""
    number = cell
    if isinstance(cell, str):
        if _THOUSANDS.fullmatch(cell):
            raise MisfitError(
                f'it is ambiguous whether "{cell}" has decimals or thousands; save it with no comma'
            )
        number = cell.replace("\N{MINUS SIGN}", "-")
        if grouped := _GROUPED.fullmatch(number):
            number = number.replace(grouped[1], "")
        number = _FLAGS.get(cell.lower(), number.replace(",", "."))
    try:
        return np.array(number, np.float64).ravel()
    except (TypeError, ValueError):
        raise DamageError(f'"{cell!s:.40}" is no number') from None


def in_byte_units(name: str, array: Array, scale: Array, offset: Array, wanted: np.dtype[Any]) -> Array:
    """Return the nearest bytes to floats that were saved for a model before it took bytes.

    They stay floats, so that a sample with NaN or an infinity can still be found and left out.
    """
    limits, floats = np.iinfo(wanted), array.astype(np.float32)
    finite = np.isfinite(floats)
    for candidate in (np.rint((floats - offset) / scale), floats):
        clipped = np.where(finite, np.clip(np.rint(candidate), limits.min, limits.max), floats)
        if (abs(clipped[finite] - candidate[finite]) <= (candidate is not floats)).all():
            return clipped
    ends = np.array([limits.min * scale + offset, limits.max * scale + offset])
    raise MisfitError(
        f'input "{name}" runs from {floats[finite].min():.4g} to {floats[finite].max():.4g}, but as '
        f"{wanted.name} with this scale and offset it covers only {ends.min():.4g} to {ends.max():.4g}"
    )


def non_finite_rows(array: Array, *, has_siblings: bool) -> dict[int, str]:
    """Say what is wrong with each row that holds NaN or an infinity, unless the input is an additive mask."""
    if array.dtype.kind != "f" or not array.size or _all_finite(array):
        return {}
    rows = array.reshape(len(array), -1)
    has_nan, has_posinf = np.isnan(rows).any(axis=1), np.isposinf(rows).any(axis=1)
    others = rows[~has_nan & ~has_posinf]
    # A model's only input, wholly -inf, masks nothing.
    is_mask = _mask_values(others).all() and (has_siblings or (others == 0).any())
    has_neginf = np.isneginf(rows).any(axis=1) & (not is_mask)
    found = {"-inf": has_neginf, "inf": has_posinf, "NaN": has_nan}
    return {int(row): what for what, rows_with in found.items() for row in np.flatnonzero(rows_with)}


def _all_finite(array: Array) -> bool:
    if array.dtype == np.float16:  # NumPy has no fast loops for it.
        return bool(array.view(np.int16).max() < 0x7C00 and array.view(np.uint16).max() < 0xFC00)
    return bool(np.isfinite(array).all())


def _mask_values(array: Array) -> Array:
    return np.asarray((array == 0) | (array <= _HUGE_NEGATIVE))
