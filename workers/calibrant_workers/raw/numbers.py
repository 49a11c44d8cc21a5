"""Turning a table's row of numbers into a model's inputs."""

import math
from typing import Any

import numpy as np

from calibrant_workers.arrays import Array
from calibrant_workers.shards.errors import DamageError, MisfitError
from calibrant_workers.shards.values import cell_numbers, convert
from calibrant_workers.signature import TensorSpec


class NumberDecoder:
    """The values fill the inputs in their order."""

    def __init__(self, inputs: list[TensorSpec]) -> None:
        self._inputs = inputs
        self._shapes = [
            [size if isinstance(size, int) else -1 for size in (each.shape or [1, None])[1:]]
            for each in inputs
        ]
        if sum(shape.count(-1) for shape in self._shapes) > (len(inputs) == 1):
            shown = ", ".join(f"{each.name} {each.shown_shape}" for each in inputs[:5])
            raise MisfitError(f"a row of numbers does not show the shape of {shown}; save the inputs as .npz")
        self._sizes = [math.prod(shape) for shape in self._shapes]
        self.count = max(sum(self._sizes), 0)  # 0 where the model takes any number.

    def __call__(self, cells: tuple[Any, ...]) -> dict[str, Array]:
        values = np.concatenate([cell_numbers(cell) for cell in cells])
        if len(values) != self.count if self.count else len(values) % -self._sizes[0]:
            raise MisfitError(f"a row has {len(values)} numbers, which do not fill the model's inputs")
        if not np.isfinite(values).all():
            raise DamageError("it holds NaN or an infinity")
        parts = np.split(values, np.cumsum(self._sizes)[:-1])
        return {
            tensor.name: convert(tensor.name, part.reshape(1, *shape), np.dtype(tensor.dtype))
            for tensor, part, shape in zip(self._inputs, parts, self._shapes, strict=True)
        }
