"""Laying a shard's arrays out as samples of the model's inputs.

An input has one row for each sample, or is shared by all of them, as a scalar or a shape input is.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from calibrant_workers.shards.column import Column, Part
from calibrant_workers.shards.errors import MisfitError
from calibrant_workers.signature import TensorSpec, show_shape


@dataclass(frozen=True)
class Samples:
    count: int
    rows: Part
    shared: Part
    labels: Part


class Layout:
    """How a model takes a batch, judged by its input of highest rank."""

    def __init__(self, inputs: list[TensorSpec]) -> None:
        self._inputs = inputs
        self._lead = max(inputs, key=_claim_to_lead)
        shape = self._lead.shape or []
        first = shape[0] if shape else None
        self._batch_name = first if isinstance(first, str) else None
        self._batch_axis = self._lead.named_batch_axis
        if self._batch_axis is None and not self._lead.mixes_rows:
            self._batch_axis = 0
        self._is_mixed = self._lead.mixes_rows and self._batch_axis != 0
        self.fixed_batch = first if isinstance(first, int) and not self._is_mixed else None
        # An input that starts with one of these, as a causal mask [T, T] does, has no row for each sample.
        self._sample_axes = {
            name for name in shape if isinstance(name, str) and shape.index(name) != self._batch_axis
        }
        self._divisible = self._first_axis_is_batch()

    def samples(self, arrays: Part, labels: Part) -> Iterator[Samples]:
        lead = arrays[self._lead.name]
        rank = self._rank(self._lead, lead)
        if lead.ndim == rank + 1 and self._is_stack(lead):
            for index in range(lead.shape[0]):
                feed = {t.name: self._entry(t, arrays[t.name], index, lead.shape[0]) for t in self._inputs}
                yield from self.samples(feed, _row_of(labels, index, lead.shape[0]))
            return
        lead = self._as_rows(self._lead, lead, None) if rank and self._divisible else lead
        is_divisible = rank and self._divisible and self._rows_agree(arrays, lead.shape[0])
        if not is_divisible or self._hides_batch(arrays, lead.shape[0]):
            yield self._as_one_feed(arrays, labels)
            return
        count = lead.shape[0]
        rows = {
            t.name: self._as_rows(t, arrays[t.name], count) for t in self._inputs if self._has_rows(t, arrays)
        }
        shared = {t.name: (t, arrays[t.name]) for t in self._inputs if t.name not in rows}
        varying = {name for name, (t, column) in shared.items() if _has_one_for_each(t, column, count)}
        self._check_named_axes(rows)
        if not varying:
            yield Samples(count, rows, {name: _exactly(*pair) for name, pair in shared.items()}, labels)
            return
        for index in range(count):
            own = {n: _exactly(t, c.row(index) if n in varying else c) for n, (t, c) in shared.items()}
            label = _row_of(labels, index, count)
            yield Samples(1, {name: c.rows(index, index + 1) for name, c in rows.items()}, own, label)

    def batch_axes(self, tensor: TensorSpec) -> list[int]:
        """Return the axes that their names show to be the batch, in an input that is fed whole."""
        # A shape input may spell out the batch, which then cannot shrink.
        if any(other.is_shape for other in self._inputs):
            return []
        axis, shape = tensor.named_batch_axis, tensor.shape or []
        if axis is None or shape[axis] in self._sample_axes:
            return []
        return [index for index, name in enumerate(shape) if name == shape[axis]]

    def _first_axis_is_batch(self) -> bool:
        """Not so for a sequence-first model, a recurrent state, or an input that decides a shape."""
        if any(tensor.sizes_batch for tensor in self._inputs):
            return False
        if self._is_mixed or (self._lead.shape is not None and len(self._lead.shape) < 2):
            return False
        if self.fixed_batch is not None:
            return True
        later = [size for tensor in self._inputs for size in (tensor.shape or [])[1:]]
        if self._lead.named_batch_axis or (self._batch_name and self._batch_name in later):
            return False
        return not any(tensor.is_shape and tensor.shape for tensor in self._inputs)

    def _is_stack(self, lead: Column) -> bool:
        """Whether an axis too many can only mean that whole batches were stacked."""
        pinned = any(isinstance(size, int) for size in self._lead.shape or ())
        return self._lead.accepts(lead.shape[1:]) and (pinned or lead.ndim == 1 or lead.shape[1] == 1)

    def _entry(self, tensor: TensorSpec, column: Column, index: int, count: int) -> Column:
        stacked = column.ndim == self._rank(tensor, column) + 1
        single_rows = self._has_rows(tensor, {tensor.name: column}) and column.ndim > 0
        return column.row(index) if column.shape[:1] == (count,) and (stacked or single_rows) else column

    def _has_rows(self, tensor: TensorSpec, arrays: Part) -> bool:
        if tensor is self._lead or tensor.shape is None:
            return arrays[tensor.name].ndim > 0 or tensor is self._lead
        if not tensor.shape or tensor.is_shape or tensor.shape[0] in self._sample_axes:
            return False
        if self.fixed_batch is None:
            return not isinstance(tensor.shape[0], int)
        is_setting = len(tensor.shape) == 1 and tensor.accepts(arrays[tensor.name].shape)
        lead = arrays.get(self._lead.name)
        if is_setting and (lead is None or lead.shape[:1] != arrays[tensor.name].shape):
            return False
        return tensor.shape[0] == self.fixed_batch

    def _rows_agree(self, arrays: Part, count: int) -> bool:
        """Inputs whose first axes have different names may differ in size, and are then fed whole."""
        return not any(
            tensor.shape
            and isinstance(tensor.shape[0], str)
            and tensor.shape[0] not in self._sample_axes
            and self._batch_name not in (None, tensor.shape[0])
            and tensor.accepts(arrays[tensor.name].shape)
            and arrays[tensor.name].shape[0] != count
            for tensor in self._inputs
        )

    def _hides_batch(self, arrays: Part, count: int) -> bool:
        """Whether a shared input may hold the batch on a later axis with no name for it, as a state does."""
        return count > 1 and any(
            size == count and not isinstance(axis, int) and axis not in self._sample_axes
            for tensor in self._inputs
            if not self._has_rows(tensor, arrays) and tensor.accepts(arrays[tensor.name].shape)
            for axis, size in zip(tensor.shape or (), arrays[tensor.name].shape, strict=False)
        )

    def _as_rows(self, tensor: TensorSpec, column: Column, count: int | None) -> Column:
        if tensor.shape is None:
            fitted = column
        else:
            sample = tensor.replace(shape=tensor.shape[1:])
            if column.ndim and sample.accepts(column.shape[1:]):
                fitted = column
            elif sample.accepts(column.shape) and count in (None, 1):
                fitted = column.reshaped(1, *column.shape)
            elif tensor.shape[1:] == [1] and column.ndim == 1:
                fitted = column.reshaped(*column.shape, 1)
            else:
                raise _misfit(tensor, column)
        if count not in (None, fitted.shape[0]):
            raise MisfitError(
                f'input "{tensor.name}" has {fitted.shape[0]} samples but "{self._lead.name}" has {count}'
            )
        return fitted

    def _as_one_feed(self, arrays: Part, labels: Part) -> Samples:
        shared = {tensor.name: _exactly(tensor, arrays[tensor.name]) for tensor in self._inputs}
        self._check_named_axes(shared)
        sizes = shared[self._lead.name].shape
        return Samples(
            1 if self._batch_axis is None or len(sizes) < 2 else sizes[self._batch_axis], {}, shared, labels
        )

    def _check_named_axes(self, arrays: Part) -> None:
        """Two inputs that give an axis the same name must give it the same size."""
        seen: dict[str, tuple[str, int]] = {}
        for tensor in self._inputs:
            sizes = arrays[tensor.name].shape if tensor.name in arrays else ()
            axes = list(tensor.shape or ())
            for axis, size in zip(axes, sizes, strict=False):
                if isinstance(axis, str) and axes.count(axis) == 1:
                    other, known = seen.setdefault(axis, (tensor.name, size))
                    if known != size:
                        raise MisfitError(
                            f'axis "{axis}" is {size} in input "{tensor.name}" but {known} in "{other}"'
                        )

    @staticmethod
    def _rank(tensor: TensorSpec, column: Column) -> int:
        return column.ndim if tensor.shape is None else len(tensor.shape)


def _row_of(labels: Part, index: int, count: int) -> Part:
    return {key: column.row(index) for key, column in labels.items() if column.shape[:1] == (count,)}


def _claim_to_lead(tensor: TensorSpec) -> tuple[bool, bool, int]:
    shape = [None, None] if tensor.shape is None else tensor.shape
    return not tensor.is_shape, len(shape) > 1 and not isinstance(shape[0], int), len(shape)


def _has_one_for_each(tensor: TensorSpec, column: Column, count: int) -> bool:
    if tensor.accepts(column.shape) or column.shape[:1] != (count,):
        return False
    return tensor.accepts(column.shape[1:]) or tensor.accepts((1, *column.shape[1:]))


def _exactly(tensor: TensorSpec, column: Column) -> Column:
    """Fit an array to an input by adding or dropping a leading axis of 1 at most."""
    for shape in (column.shape, (1, *column.shape), column.shape[column.shape[:1] == (1,) :]):
        if tensor.accepts(shape):
            return column.reshaped(*shape)
    raise _misfit(tensor, column)


def _misfit(tensor: TensorSpec, column: Column) -> MisfitError:
    cause = (
        f'input "{tensor.name}" is {show_shape(column.shape)} but the model takes {show_shape(tensor.shape)}'
    )
    sample = tensor.replace(shape=(tensor.shape or [])[1:])
    sizes = column.shape[-len(sample.shape) :] if sample.shape else ()
    if len(sizes) > 1 and sample.accepts(sizes[-1:] + sizes[:-1]):
        cause += "; the data looks channels-last"
    elif len(sizes) > 1 and sample.accepts(sizes[1:] + sizes[:1]):
        cause += "; the data looks channels-first"
    return MisfitError(cause)
