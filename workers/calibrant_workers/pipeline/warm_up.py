"""Having CuPy compile its kernels for tuning while a job is still collecting."""

import threading
from contextlib import suppress
from functools import cache

import numpy as np
import onnx_ir as ir

from calibrant_workers.inference.device_arrays import cupy_obstacle


@cache
def start_warming_up() -> None:
    threading.Thread(target=_tune_made_up_layers, daemon=True).start()


def _tune_made_up_layers() -> None:
    """CuPy has a kernel for each operation and layout, so each common kind of layer is here."""
    if cupy_obstacle():
        return
    import cupy

    from calibrant_workers.graph.editing import constant_value
    from calibrant_workers.quantization.algorithms.regions import Region
    from calibrant_workers.quantization.algorithms.tuning import Unit
    from calibrant_workers.quantization.algorithms.watching import WatchedUnit
    from calibrant_workers.quantization.grids import INT8
    from calibrant_workers.quantization.layers import find_layer
    from calibrant_workers.search.tune import Tuning, tune_unit

    random = np.random.default_rng(0)
    for op, shape, weight, attributes in (
        ("MatMul", (4, 160, 136), (136, 130), {}),
        ("Conv", (4, 16, 14, 14), (8, 16, 3, 3), {"pads": [1] * 4}),
        ("Conv", (4, 64, 14, 14), (8, 64, 1, 1), {}),
    ):
        constant = constant_value("w", ir.Tensor(random.standard_normal(weight, np.float32)))
        node = ir.node(op, [ir.val("x"), constant], attributes, name=op)
        layer = find_layer(node)
        assert layer is not None
        unit = Unit([layer], Region(layer.input_channels, ["x"], [layer]))
        with suppress(Exception):  # If it matters, it happens again in the task.
            watched = WatchedUnit(unit, {op: node}, 400, cupy)
            for _ in range(2):
                watched.add({"x": cupy.asarray(random.standard_normal(shape, np.float32))})
            if tuner := watched.tuner(shrink_only=False):
                tune_unit(unit, tuner, Tuning(), INT8)
