"""Widening the data's shapes to those that a default profile has to take."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calibrant_workers.signature import ShapeSpan, TensorSpec

Spans = dict[str, ShapeSpan]
Feeds = dict[str, NDArray[Any]]
Shapes = Mapping[str, Sequence[int]]
Axis = tuple[str, int]


def with_shared_names(spans: Spans, inputs: list[TensorSpec], seen: Sequence[Shapes]) -> Spans:
    """Axes of one name and size have one range, as a recurrent state's batch has the input's."""
    alike: dict[tuple[str | int, ...], list[Axis]] = {}
    for tensor in inputs:
        for axis, name in enumerate(tensor.shape or ()):
            if isinstance(name, str) and not tensor.is_shape:
                sizes = (shapes[tensor.name][axis] for shapes in seen)
                alike.setdefault((name, *sizes), []).append((tensor.name, axis))
    for axes in alike.values():
        least, most = min(spans[n].min[a] for n, a in axes), max(spans[n].max[a] for n, a in axes)
        spans = _widened(spans, axes, least, most)
    return spans


def with_sums(spans: Spans, inputs: list[TensorSpec], seen: Sequence[Shapes]) -> Spans:
    """A decoder's mask is as long as its past and its new tokens together, at both ends of a profile too."""
    alike: dict[tuple[int, ...], list[Axis]] = {}
    for name, axis in _lengths(inputs):
        alike.setdefault(tuple(shapes[name][axis] for shapes in seen), []).append((name, axis))
    varying = [sizes for sizes in alike if len({*sizes}) > 1]
    for pair in combinations(varying, 2):
        parts = [alike[sizes][0] for sizes in pair]
        least, most = (sum(getattr(spans[n], end)[axis] for n, axis in parts) for end in ("min", "max"))
        for sizes, axes in alike.items():
            if len(offsets := {*(np.array(sizes) - np.sum(pair, 0)).tolist()}) == 1 and min(offsets) >= 0:
                spans = _widened(spans, axes, least + min(offsets), most + min(offsets))
    return spans


def with_least_length(
    spans: Spans,
    inputs: list[TensorSpec],
    seen: Sequence[Shapes],
    example: Feeds,
    runs: Callable[[Feeds], bool],
) -> Spans:
    """Where the inputs share one length, as of a text, it starts at the least with which the model `runs`."""
    axes = _lengths(inputs)
    is_shared = all(len({shapes[name][axis] for name, axis in axes}) == 1 for shapes in seen)
    if not is_shared or len(dict(axes)) < len(axes) or any(tensor.is_shape for tensor in inputs):
        return spans
    shortest = min(spans[name].min[axis] for name, axis in axes)

    def takes(length: int) -> bool:
        # With the next one too, since a length of 1 also broadcasts against any that the graph has fixed.
        return all(
            runs(example | {name: example[name].take(range(each), axis) for name, axis in axes})
            for each in range(length, min(length + 2, shortest))
        )

    enough = 1
    while enough < shortest and not takes(enough):  # Short trials are cheap.
        enough *= 2
    lengths = range(enough // 2 + 1, min(enough, shortest))
    return _widened(spans, axes, lengths.start + bisect_left(lengths, True, key=takes), 0)


def _lengths(inputs: list[TensorSpec]) -> list[Axis]:
    """The dynamic axes but the batch."""
    dynamic = [
        (tensor, axis, size)
        for tensor in inputs
        for axis, size in enumerate(tensor.shape or ())
        if not isinstance(size, int)
    ]

    def is_batch(tensor: TensorSpec, axis: int) -> bool:
        named = tensor.named_batch_axis
        return axis == named or (named is None and axis == 0 and not tensor.mixes_rows)

    names = {size for tensor, axis, size in dynamic if size and is_batch(tensor, axis)}
    return [
        (tensor.name, axis) for tensor, axis, size in dynamic if not (size in names or is_batch(tensor, axis))
    ]


def _widened(spans: Spans, axes: list[Axis], least: int, most: int) -> Spans:
    spans = {name: span.model_copy(deep=True) for name, span in spans.items()}
    for name, axis in axes:
        span = spans[name]
        span.min[axis], span.max[axis] = min(span.min[axis], least), max(span.max[axis], most)
    return spans
