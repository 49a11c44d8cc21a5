"""An [outputs, K] matrix in blocks along K, each with a scale of its own."""

import numpy as np

from calibrant_workers.arrays import Array, library_of
from calibrant_workers.quantization.grids import Format


def in_blocks(matrix: Array, size: int) -> Array:
    """As [outputs, blocks, size], with zeros to fill the last block."""
    if missing := -matrix.shape[1] % size:
        matrix = library_of(matrix).pad(matrix, ((0, 0), (0, missing)))
    return matrix.reshape(len(matrix), -1, size)


def block_steps(blocks: Array, form: Format) -> Array:
    """The least scale of each block that clips nothing."""
    grid = form.weights
    steps: Array = np.maximum(blocks.max(2) / np.float32(grid.limit), blocks.min(2) / np.float32(grid.lowest))
    return steps.clip(np.float32(2**-24), None)
