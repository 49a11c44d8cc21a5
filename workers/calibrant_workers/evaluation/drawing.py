"""Choosing the evaluation samples at random: each alone, or in whole groups."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from calibrant_workers.arrays import Array

_LEAST_SHARDS = 16
_LEAST_GROUPS = 64  # A figure rests on their number, however many samples each has.
_MOST_GROWTH = 8

# A shard's number, samples of it, and the half that groups put them in.
Draw = tuple[int, set[int], bool | None]


def draw_samples(sizes: list[int], samples: int) -> Iterator[Draw]:
    """`sizes` are the shards', in the order of their hashes, so the first few are as good as any."""
    starts = np.cumsum([0, *sizes])
    pool = starts[min(max(int(np.searchsorted(starts, samples)), min(samples, _LEAST_SHARDS)), len(sizes))]
    drawn = np.random.default_rng(0).choice(pool, min(samples, pool), replace=False)
    return ((number, wanted, None) for number, wanted in _by_shard(drawn, sizes) if wanted)


def draw_groups(groups: Iterable[str], sizes: list[int], samples: int, *, is_exact: bool) -> Iterator[Draw]:
    """`groups` has each sample's. As many are drawn as hold `samples`, or unless that `is_exact`, enough."""
    known: dict[str, int] = {}
    numbers = np.array([known.setdefault(each, len(known)) for each in groups])
    order = np.random.default_rng(0).permutation(len(known))
    totals = np.cumsum(np.bincount(numbers)[order])
    count, most = np.searchsorted(totals, [samples, _MOST_GROWTH * samples]) + 1
    drawn = order[: count if is_exact else max(count, min(_LEAST_GROUPS, most))]
    halves = (_by_shard(np.flatnonzero(np.isin(numbers, drawn[first::2])), sizes) for first in (0, 1))
    for (number, choosing), (_, others) in zip(*halves, strict=True):
        yield from ((number, wanted, side) for wanted, side in ((choosing, True), (others, False)) if wanted)


def _by_shard(drawn: Array, sizes: list[int]) -> Iterator[tuple[int, set[int]]]:
    for number, (start, stop) in enumerate(pairwise(np.cumsum([0, *sizes]))):
        yield number, {*(drawn[(start <= drawn) & (drawn < stop)] - start).tolist()}
