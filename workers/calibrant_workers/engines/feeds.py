"""Making evaluation batches fit an optimization profile."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calibrant.spec.shapes import Profile, ShapeRange
from calibrant_workers.arrays import Arrays
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.signature import OutputSpec, TensorSpec


def fit(
    batch: ReferenceBatch, profile: Profile, inputs: Sequence[TensorSpec], outputs: Sequence[OutputSpec]
) -> Iterator[ReferenceBatch]:
    """Yield the batch, or its samples batched anew and so perhaps without outputs, or nothing."""
    fixed = (each for each in inputs if not (each.is_dynamic or each.is_shape))
    profile = {each.name: ShapeRange.model_validate(each.shape) for each in fixed} | profile
    if _fits(batch.inputs, profile, inputs):
        yield batch
        return
    rows = (batch.rows,)
    batched = [
        t.name
        for t in inputs
        if t.name in profile and not t.is_shape and batch.inputs[t.name].shape[:1] == rows
    ]
    if not batched or any(each.sizes_batch for each in inputs):
        return
    least = max(profile[name].min[0] for name in batched)
    most = max(min(profile[name].max[0] for name in batched), 1)
    for start in range(0, batch.samples, most):
        chosen = np.arange(start, min(start + most, batch.samples))
        filled = np.resize(chosen, max(len(chosen), least))
        feeds = batch.inputs | {name: batch.inputs[name][filled] for name in batched}
        if _fits(feeds, profile, inputs):
            kept = rows_of(batch, filled).outputs if is_by_rows(batch, inputs, outputs) else {}
            yield replace(batch.rebatched(feeds, chosen.tolist(), len(filled) - len(chosen)), outputs=kept)


def is_by_rows(batch: ReferenceBatch, inputs: Sequence[TensorSpec], outputs: Sequence[OutputSpec]) -> bool:
    """Whether each sample has a row of every tensor to itself."""
    arrays = [*(each for each in batch.inputs.values() if each.ndim), *batch.outputs.values()]
    return (
        all(each.shape[:1] == (batch.rows,) for each in arrays)
        and not any(each.is_shape or each.mixes_rows or each.named_batch_axis for each in (*inputs, *outputs))
        and not any(each.sizes_batch for each in inputs)
        and not any(each.entries_axis == 0 for each in outputs)
    )


def rows_of(batch: ReferenceBatch, rows: NDArray[Any]) -> ReferenceBatch:
    """Of a batch that is by rows, with none of its names or labels."""
    inputs, outputs = (
        {name: each[rows] if each.ndim else each for name, each in arrays.items()}
        for arrays in (batch.inputs, batch.outputs)
    )
    return ReferenceBatch(inputs, len(rows), outputs=outputs, parts=batch.parts)


def at_optimum(profile: Profile, inputs: Sequence[TensorSpec], example: Arrays | None) -> Arrays:
    """Return inputs of the profile's `opt` shapes: the example cropped or repeated, or else made up."""
    if example and any(each.sizes_batch for each in inputs) and _fits(example, profile, inputs):
        return example  # Its lengths would fit no other shape.
    feeds: Arrays = {}
    for tensor in inputs:
        sizes: Any = profile[tensor.name].opt if tensor.name in profile else tensor.shape
        if tensor.is_shape:
            feeds[tensor.name] = np.array(sizes, tensor.dtype).reshape(-1 if tensor.shape else ())
        elif example and example[tensor.name].size:
            array = example[tensor.name]
            for axis, size in enumerate(sizes):
                array = array.take(range(size), axis, mode="wrap")
            feeds[tensor.name] = array
        else:
            feeds[tensor.name] = np.ones(sizes, tensor.dtype)
    return feeds


def _fits(feeds: Arrays, profile: Profile, inputs: Sequence[TensorSpec]) -> bool:
    for tensor in inputs:
        if bounds := profile.get(tensor.name):
            sizes = np.ravel(feeds[tensor.name] if tensor.is_shape else feeds[tensor.name].shape)
            if (sizes < bounds.min).any() or (sizes > bounds.max).any():
                return False
    return True
