"""Showing the tuning samples to a unit of layers."""

from types import ModuleType

import numpy as np
import onnx_ir as ir

from calibrant_workers.arrays import Array
from calibrant_workers.quantization.algorithms.observations import Channels, Moments
from calibrant_workers.quantization.algorithms.tuning import Tuner, Unit, input_key
from calibrant_workers.quantization.matrices import input_rows


class WatchedUnit:
    """One unit, and what the samples have shown of it."""

    def __init__(self, unit: Unit, nodes: dict[str, ir.Node], rows_a_batch: int, xp: ModuleType) -> None:
        self._unit, self._nodes, self._rows_a_batch, self._xp = unit, nodes, rows_a_batch, xp
        self._channels = {name: Channels(*form, xp) for name, form in unit.channels.items()}
        self._moments = {input_key(layer): Moments(layer, xp) for layer in unit.distinct_readers}
        self._rng = np.random.default_rng(0)

    def add(self, activations: dict[str, Array]) -> None:
        for name, channels in self._channels.items():
            channels.add(activations[name])
        for layer in self._unit.distinct_readers:
            rows = input_rows(
                layer, self._nodes[layer.name], activations[layer.input], self._rows_a_batch, self._rng
            )
            self._moments[input_key(layer)].add(rows)

    def tuner(self, shrink_only: bool) -> Tuner | None:
        """None if a tensor never held a finite row."""
        counts = [sum(each.positions) for each in self._channels.values()]
        if not all([*counts, *(each.rows for each in self._moments.values())]):
            return None
        weights = {
            layer.name: self._xp.asarray(layer.weight(self._nodes[layer.name])) for layer in self._unit.layers
        }
        return Tuner(self._unit, weights, self._channels, self._moments, shrink_only)
