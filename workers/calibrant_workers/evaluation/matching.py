"""Pairing the entries of two lists, such as detections, whose order and number may differ.

An entry without a partner is paired with nothing, and so counts as wholly lost or wholly made up.
"""

from collections.abc import Mapping

import numpy as np

from calibrant_workers.arrays import Array, Arrays
from calibrant_workers.evaluation.noise import is_categorical

_MOST_PAIRS = 1 << 24  # Past this, entries that are not identical go by their order.
_MOST_FEATURES = 256  # Boxes, scores and classes decide. Masks would only make it slow.


def aligned(expected: Arrays, actual: Arrays, axes: Mapping[str, int], rows: int) -> tuple[Arrays, Arrays]:
    """Return both with equal shapes. `axes` are those along which outputs are known to list entries."""
    lists: dict[tuple[bool, int, int], dict[str, int]] = {}  # Outputs that describe the same entries.
    expected, actual = dict(expected), dict(actual)
    for name, wanted in expected.items():
        got = actual[name]
        differing = [
            axis for axis, sizes in enumerate(zip(wanted.shape, got.shape, strict=False)) if len({*sizes}) > 1
        ]
        if wanted.ndim != got.ndim or len(differing) > 1:
            expected[name], actual[name] = _unrelated(wanted.ravel(), got.ravel())
        elif (axis := differing[0] if differing else axes.get(name)) is not None:
            by_sample = axis > 0 and len(wanted) == rows and (wanted.dtype.kind == "f" or wanted.ndim > 2)
            lists.setdefault((by_sample, wanted.shape[axis], got.shape[axis]), {})[name] = axis
    for (by_sample, *lengths), members in sorted(lists.items(), reverse=True):
        if by_sample:  # Integers such as [N, K] classes belong with the boxes [N, K, 4].
            flat = lists.get((False, *lengths), {})  # type: ignore[arg-type]
            members |= {
                name: flat.pop(name) for name in list(flat) if flat[name] and len(expected[name]) == rows
            }
        if members:
            _align(expected, actual, members, by_sample)
    return expected, actual


def _align(expected: Arrays, actual: Arrays, members: dict[str, int], by_sample: bool) -> None:
    def entries(arrays: Arrays) -> list[Array]:
        """Each as [samples, entries, ...]."""
        moved = [np.moveaxis(arrays[name], axis, int(by_sample)) for name, axis in members.items()]
        return [array if by_sample else array[np.newaxis] for array in moved]

    sides = entries(expected), entries(actual)
    orders = [_pair(*([each[row] for each in side] for side in sides)) for row in range(len(sides[0][0]))]
    length = max(order.shape[1] for order in orders)
    order = np.stack(
        [np.pad(each, ((0, 0), (0, length - each.shape[1])), constant_values=-1) for each in orders], 1
    )
    for arrays, side, picks in zip((expected, actual), sides, order, strict=True):
        for (name, axis), array in zip(members.items(), side, strict=True):
            with_nothing = np.concatenate([array, _nothing(array, (len(array), 1, *array.shape[2:]))], 1)
            picked = with_nothing[np.arange(len(array))[:, np.newaxis], picks]
            arrays[name] = np.moveaxis(picked if by_sample else picked[0], int(by_sample), axis)


def _pair(expected: list[Array], actual: list[Array]) -> Array:
    """Return the two indices of each pair, as [2, pairs], with -1 for nothing."""
    from scipy.optimize import linear_sum_assignment  # Slow to import, and few models need it.
    from scipy.spatial.distance import cdist

    wanted, got = _features(expected), _features(actual)
    if all(map(is_categorical, expected)):  # Indices are the same or not; nearness means nothing.
        codes = np.unique(np.concatenate([wanted, got]), axis=0, return_inverse=True)[1].ravel()
        ours, theirs = map(_told_apart, np.split(codes, [len(wanted)]))
        _, left, right = np.intersect1d(ours, theirs, return_indices=True)
    elif 0 < len(wanted) * len(got) <= _MOST_PAIRS:
        spread = np.concatenate([wanted, got]).std(0) + 1e-30
        left, right = linear_sum_assignment(cdist(wanted / spread, got / spread))
    else:
        left = right = np.arange(min(len(wanted), len(got)))
    lost, made_up = np.setdiff1d(np.arange(len(wanted)), left), np.setdiff1d(np.arange(len(got)), right)
    none = np.full_like(lost, -1), np.full_like(made_up, -1)
    return np.array([np.concatenate([left, lost, none[1]]), np.concatenate([right, none[0], made_up])])


def _features(arrays: list[Array]) -> Array:
    flat = [array.reshape(len(array), int(np.prod(array.shape[1:]))) for array in arrays]
    narrow = [each for each in flat if each.shape[1] <= _MOST_FEATURES] or flat
    return np.nan_to_num(np.concatenate(narrow, 1, dtype=np.float64), posinf=0, neginf=0)


def _told_apart(codes: Array) -> Array:
    """Number the repeats of each code, so that each finds a partner of its own."""
    order = codes.argsort(kind="stable")
    repeats = np.empty_like(codes)
    repeats[order] = np.arange(len(codes)) - np.searchsorted(codes[order], codes[order])
    return np.asarray(codes << 32 | repeats)


def _unrelated(wanted: Array, got: Array) -> tuple[Array, Array]:
    return np.concatenate([wanted, _nothing(wanted, got.shape)]), np.concatenate(
        [_nothing(got, wanted.shape), got]
    )


def _nothing(like: Array, shape: tuple[int, ...]) -> Array:
    """Zero, or an index that no entry has."""
    return np.full(
        shape, np.iinfo(like.dtype).max if like.dtype.kind in "iu" and like.itemsize > 1 else 0, like.dtype
    )
