"""A model's inputs and outputs, and the shapes seen in data."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calibrant.errors import CalibrantError
from calibrant.record import Record
from calibrant.spec.data import CompactInput

PAST, PRESENT = "past_key_values.", "present."  # How the names of a decoder's caches begin.
_BATCH_NAME = re.compile(r"batch.*|bs|bsz", re.IGNORECASE)
_TIME_NAME = re.compile(r"[lst]|(seq|time|len).*", re.IGNORECASE)


class Tokens(Record):
    """What a text model's tables show."""

    positions: int | None = None  # How many it has, where they limit a text's length.
    skips_padding: bool = False  # They look meant to be counted from after the padding's id, as RoBERTa's.


class TensorSpec(Record):
    name: str
    dtype: str  # A NumPy name, such as "float32".
    shape: list[int | str | None] | None  # A name or None marks a dynamic axis; None alone, an unknown rank.
    is_shape: bool = False  # Its values decide shapes, so spans and profiles hold values instead of sizes.
    mixes_rows: bool = False  # The model computes across its first axis, as over time or a picture's height.
    sizes_batch: bool = False  # Its values decide a shape for the whole batch, as the longest length does.
    tokens: Tokens | None = None  # For an input that indexes such a table.

    @property
    def is_dynamic(self) -> bool:
        return self.shape is None or not all(isinstance(size, int) for size in self.shape)

    @property
    def shown_shape(self) -> str:
        return show_shape(self.shape)

    @property
    def named_batch_axis(self) -> int | None:
        """The first axis whose name is one that exporters give a batch."""
        names = [size if isinstance(size, str) else "" for size in self.shape or ()]
        for axis, name in enumerate(names):
            # Further back, a lone N counts points or tokens unless time comes first.
            is_first = axis == 0 and not self.mixes_rows
            follows_time = axis > 0 and (self.mixes_rows or _TIME_NAME.fullmatch(names[0]))
            if (name.lower() in ("b", "n") and (is_first or follows_time)) or _BATCH_NAME.fullmatch(name):
                return axis
        return None

    @property
    def length_axes(self) -> list[int]:
        """The dynamic axes but the batch."""
        named = self.named_batch_axis
        batch = 0 if named is None and not self.mixes_rows else named
        return [
            axis for axis, size in enumerate(self.shape or ()) if axis != batch and not isinstance(size, int)
        ]

    def accepts(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            size == wanted for size, wanted in zip(shape, self.shape, strict=True) if isinstance(wanted, int)
        )


class OutputSpec(TensorSpec):
    last_op: str = ""  # The operator that computes its values, before any that only rearrange them.
    parts: list[str] = []  # The tensors that a final Concat joins into it.
    index_parts: list[str] = []  # Those of them that are integers, cast to float.
    entries_axis: int | None = None  # Along it lie selected entries, such as detections, in no fixed order.

    def size(self, axis: int) -> int:
        """0 where it is not known."""
        size = self.shape[axis] if self.shape and axis < len(self.shape) else None
        return size if isinstance(size, int) else 0

    def is_named(self, pattern: str) -> bool:
        return bool(re.search(pattern, self.name, re.IGNORECASE))


class ShapeSpan(Record):
    """The least and greatest size seen along each axis."""

    min: list[int]
    max: list[int]
    opt: list[int] | None = None  # The data's greatest, if `max` is beyond it.


def join_spans(spans: Iterable[dict[str, ShapeSpan]]) -> dict[str, ShapeSpan]:
    joined: dict[str, ShapeSpan] = {}
    for by_input in spans:
        for name, span in by_input.items():
            seen = joined.get(name, span)
            joined[name] = ShapeSpan(
                min=list(map(min, seen.min, span.min)), max=list(map(max, seen.max, span.max))
            )
    return joined


def is_channels_last(shape: Sequence[int | str | None]) -> bool:
    return shape[-1] in (1, 3) and shape[1] not in (1, 3)


def picture_size(inputs: Iterable[NDArray[Any]]) -> tuple[int, int] | None:
    """The width and height of the first input that could be pictures."""
    shape = next((array.shape for array in inputs if array.ndim == 4), None)
    return (shape and ((shape[2], shape[1]) if is_channels_last(shape) else (shape[3], shape[2]))) or None


def show_shape(shape: Sequence[int | str | None] | None) -> str:
    if shape is None:
        return "any shape"
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def per_channel(
    name: str, compact: CompactInput, shape: Sequence[int | str | None] | None
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return an 8-bit input's scale and offset, shaped to broadcast along its channel axis."""
    scale, offset = np.array(compact.scale, np.float32), np.array(compact.offset, np.float32)
    channels = max(scale.size, offset.size)
    if channels == 1:
        return scale.reshape(()), offset.reshape(())
    rank = len(shape or ())
    axes = [axis for axis, size in enumerate(shape or ()) if size == channels]
    if compact.axis is not None:
        axes = [axis for axis in axes if compact.axis in (axis, axis - rank)]
    if len(axes) != 1:
        fault = f"several axes of {channels}; set `axis`" if axes else f"no such axis of {channels}"
        raise CalibrantError(
            "invalid_input", f'input "{name}" is given {channels} scales, but {show_shape(shape)} has {fault}'
        )
    trailing = [1] * (rank - axes[0] - 1)
    return scale.reshape(-1, *trailing), offset.reshape(-1, *trailing)
