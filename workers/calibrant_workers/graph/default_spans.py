"""From the data's shapes to those that a default profile takes: more of them, and only such as run."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations

import numpy as np
import onnx_ir as ir

from calibrant.errors import CalibrantError
from calibrant.record import Problem
from calibrant_workers.arrays import Arrays
from calibrant_workers.graph.text_inputs import USUAL_LENGTH, role_of
from calibrant_workers.graph.trial_shapes import find_fault, show_shapes
from calibrant_workers.signature import ShapeSpan, TensorSpec

Spans = dict[str, ShapeSpan]
Shapes = Mapping[str, Sequence[int]]
Axis = tuple[str, int]

# An engine keeps room for its greatest shape.
MOST_SCORES = 32 * 2048**2  # Of one attention head, over a batch.
MOST_VALUES = 2**31 - 1  # Of an output, such as a vocabulary's logits. Some TensorRT layers take no more.


class DefaultSpans:
    def __init__(
        self,
        data: Spans,
        inputs: list[TensorSpec],
        seen: Sequence[Shapes],
        example: Arrays,
        runs: Callable[[Arrays], bool],
    ) -> None:
        """`seen` has the shapes of batches that ran, and `example` is one of them."""
        self._inputs, self._seen, self._example, self._runs = inputs, seen, example, runs
        spans = _with_sums(_with_shared_names(data, inputs, seen), inputs, seen)
        self.spans = _with_least_length(spans, inputs, seen, example, runs)
        self.warnings: list[Problem] = []
        lengths = _lengths(inputs)
        self._lengths = _alike(lengths, seen)
        ranging = [
            (tensor.name, axis)
            for tensor in inputs
            if not tensor.is_shape
            for axis, (least, most) in enumerate(
                zip(spans[tensor.name].min, spans[tensor.name].max, strict=True)
            )
            if least == 1 < most and (tensor.name, axis) not in lengths and (tensor.shape or not axis)
        ]
        self._batch = next(iter(_alike(ranging, seen).values()), [])

    def fit(self, model: ir.Model, outputs: Arrays, *, is_needed: bool) -> None:
        """For a job that gives no profile. `outputs` are the example's. With no target, none `is_needed`."""
        if any(tensor.is_shape for tensor in self._inputs):
            return  # No other shape can be tried, since it may have to agree with their values.
        if self._batch:
            self._fit_batch(model)
        for axes in self._lengths.values():
            self._lengthen(axes, outputs)
        # The ends of one length have run, but not those of a height and a width together.
        ends = ("min", "max") if len(self._lengths) > 1 else ()
        if fault := next(filter(None, (self._fault(model, end) for end in ends)), None):
            self.spans = {}  # A later job that builds from this one has to give its own.
            if is_needed:
                cause = f"the data's shapes make no one range, since {fault}"
                raise CalibrantError("invalid_profile", f"{cause}; give `profiles`, one for each shape")

    def _fit_batch(self, model: ir.Model) -> None:
        name, axis = self._batch[0]
        own, most = self._example[name].shape[axis], self.spans[name].max[axis]
        ran = {shapes[name][axis] for shapes in self._seen}

        def takes(size: int) -> bool:
            return size in ran or size > most or self._runs(self._of_one_sample(size))

        # Two sizes beside 1, which broadcasts against any that the graph has fixed.
        is_free = takes(2) and takes(3 if ran <= {1, 2} else max(ran))
        if not (is_free and takes(1)):
            if not self._runs(self._of_one_sample(own)):
                return  # It was the sample that failed alone, as one shorter than its batch may.
            is_free = is_free and takes(3)
            self.spans = _with_range(self.spans, self._batch, *((2, most) if is_free else [max(ran)] * 2))
        least = self.spans[name].min[axis]
        if is_free and most > max(ran) and self._fault(model, "max"):
            self.spans = _with_range(self.spans, self._batch, least, max(ran))
        if (ends := (least, self.spans[name].max[axis])) != (1, most):
            sizes = " to ".join(map(str, dict.fromkeys(ends)))
            self._warn(f"the model fails on other batches, so the engine takes batches of {sizes} only")

    def _lengthen(self, axes: list[Axis], outputs: Arrays) -> None:
        """Up to the model's limit. The engine stays tuned for the data's length."""
        tensors = {tensor.name: tensor for tensor in self._inputs}
        texts = [(name, axis, tokens) for name, axis in axes if (tokens := tensors[name].tokens)]
        if not texts or not all(self._example[name].size for name, _ in axes):
            return
        name, axis, tokens = texts[0]
        firsts = [self._example[n].take(0, a).max() for n, a in axes if role_of(n) == "positions"]
        limit = tokens.positions - int(max(firsts, default=0)) if tokens.positions else USUAL_LENGTH
        rows = math.prod(self.spans[name].max) // self.spans[name].max[axis]
        width = max(each.size for each in outputs.values()) / self._example[name].size
        room = int(min(math.sqrt(MOST_SCORES / rows), MOST_VALUES / max(rows * width, 1)))
        shortest, longest = self.spans[name].max[axis], min(limit, room)
        few = self._of_one_sample(self.spans[self._batch[0][0]].min[self._batch[0][1]] if self._batch else 0)

        def fails(length: int) -> bool:
            return not self._runs(_resized(few, axes, length))

        # A longer trial would be slow, and the table of positions has been tried further.
        if shortest < (tried := min(longest, max(USUAL_LENGTH, shortest + 1))) and fails(tried):
            longest = bisect_left(range(tried), True, lo=shortest + 1, key=fails) - 1
        elif limit > max(room, shortest):
            self._warn(
                f"the engine takes up to {max(room, shortest):,} tokens and not {limit:,}, to leave room for "
                f"batches of {rows}; for more, lower batch_size or give `profiles`"
            )
        if longest > shortest:
            tuned = {
                n: self.spans[n].replace(opt=[*(self.spans[n].opt or self.spans[n].max)]) for n, _ in axes
            }
            self.spans = _with_range(self.spans | tuned, axes, self.spans[name].min[axis], longest)

    def _of_one_sample(self, size: int) -> Arrays:
        feeds = dict(self._example)
        for name, axis in self._batch:
            feeds[name] = feeds[name].take([0] * size, axis)
        return feeds

    def _fault(self, model: ir.Model, end: str) -> str | None:
        """Inference is quick at any size and blind to values. A run then shows whether it is right."""
        shapes = {name: getattr(span, end) for name, span in self.spans.items()}
        is_empty = not all(each.size and all(shapes[name]) for name, each in self._example.items())
        if is_empty or not (fault := find_fault(model, shapes)):
            return None
        feeds = {name: np.resize(each, shapes[name]) for name, each in self._example.items()}
        return None if self._runs(feeds) else f"the model cannot take {show_shapes(shapes)}: {fault}"

    def _warn(self, message: str) -> None:
        self.warnings.append(Problem(code="default_profile", message=message))


def _with_shared_names(spans: Spans, inputs: list[TensorSpec], seen: Sequence[Shapes]) -> Spans:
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


def _with_sums(spans: Spans, inputs: list[TensorSpec], seen: Sequence[Shapes]) -> Spans:
    """A decoder's mask is as long as its past and its new tokens together, at both ends of a profile too."""
    alike = _alike(_lengths(inputs), seen)
    varying = [sizes for sizes in alike if len({*sizes}) > 1]
    for pair in combinations(varying, 2):
        parts = [alike[sizes][0] for sizes in pair]
        least, most = (sum(getattr(spans[n], end)[axis] for n, axis in parts) for end in ("min", "max"))
        for sizes, axes in alike.items():
            if len(offsets := {*(np.array(sizes) - np.sum(pair, 0)).tolist()}) == 1 and min(offsets) >= 0:
                spans = _widened(spans, axes, least + min(offsets), most + min(offsets))
    return spans


def _with_least_length(
    spans: Spans,
    inputs: list[TensorSpec],
    seen: Sequence[Shapes],
    example: Arrays,
    runs: Callable[[Arrays], bool],
) -> Spans:
    """Where the inputs share one length, as of a text, it starts at the least with which the model `runs`."""
    axes = _lengths(inputs)
    is_shared = all(len({shapes[name][axis] for name, axis in axes}) == 1 for shapes in seen)
    if not is_shared or len(dict(axes)) < len(axes) or any(tensor.is_shape for tensor in inputs):
        return spans
    shortest = min(spans[name].min[axis] for name, axis in axes)

    def takes(length: int) -> bool:
        # With the next one too, since a length of 1 also broadcasts against any that the graph has fixed.
        return all(runs(_resized(example, axes, each)) for each in range(length, min(length + 2, shortest)))

    enough = 1
    while enough < shortest and not takes(enough):  # Short trials are cheap.
        enough *= 2
    lengths = range(enough // 2 + 1, min(enough, shortest))
    return _widened(spans, axes, lengths.start + bisect_left(lengths, True, key=takes), 0)


def _lengths(inputs: list[TensorSpec]) -> list[Axis]:
    """The dynamic axes but the batch."""
    batches = {
        size
        for tensor in inputs
        for axis, size in enumerate(tensor.shape or ())
        if isinstance(size, str) and axis not in tensor.length_axes
    }
    return [
        (tensor.name, axis)
        for tensor in inputs
        for axis in tensor.length_axes
        if tensor.shape and tensor.shape[axis] not in batches
    ]


def _alike(axes: list[Axis], seen: Sequence[Shapes]) -> dict[tuple[int, ...], list[Axis]]:
    """Grouped by the sizes that they had."""
    alike: dict[tuple[int, ...], list[Axis]] = {}
    for name, axis in axes:
        alike.setdefault(tuple(shapes[name][axis] for shapes in seen), []).append((name, axis))
    return alike


def _resized(feeds: Arrays, axes: list[Axis], size: int) -> Arrays:
    """Cut short, or repeated."""
    feeds = dict(feeds)
    for name, axis in axes:
        feeds[name] = feeds[name].take(range(size), axis, mode="wrap")
    return feeds


def _with_range(spans: Spans, axes: list[Axis], least: int, most: int) -> Spans:
    spans = {name: span.model_copy(deep=True) for name, span in spans.items()}
    for name, axis in axes:
        spans[name].min[axis], spans[name].max[axis] = least, most
    return spans


def _widened(spans: Spans, axes: list[Axis], least: int, most: int) -> Spans:
    spans = {name: span.model_copy(deep=True) for name, span in spans.items()}
    for name, axis in axes:
        span = spans[name]
        span.min[axis], span.max[axis] = min(span.min[axis], least), max(span.max[axis], most)
    return spans
