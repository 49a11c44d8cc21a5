"""Fitting smoothing and weights to the tuning samples, one region at a time."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from calibrant_workers.arrays import Array, library_of, on_host
from calibrant_workers.quantization.algorithms.backgrounds import Backgrounds
from calibrant_workers.quantization.algorithms.gptq import Gptq
from calibrant_workers.quantization.algorithms.observations import Channels, Moments
from calibrant_workers.quantization.algorithms.regions import Region, find_regions, shares_weight
from calibrant_workers.quantization.algorithms.shifting import shift_and_range
from calibrant_workers.quantization.algorithms.smoothing import Rescaling
from calibrant_workers.quantization.grids import INT8, Grid
from calibrant_workers.quantization.layers import Layer
from calibrant_workers.quantization.matrices import as_matrix, from_matrix, is_one_matrix, per_column
from calibrant_workers.quantization.placement import Placement
from calibrant_workers.quantization.rewriter import nodes_by_name
from calibrant_workers.quantization.thresholds import Thresholds

# So many random mixtures of a product's outputs have nearly the noise power of them all.
_MIXTURES = 128
_BACKGROUND_ROWS = 256

Choice = tuple[float, bool]  # A strength, and whether to centre. At a strength of 0 a ReLU is only shifted.


@dataclass(frozen=True)
class Unit:
    """Layers that are tuned together, because they read one region."""

    layers: list[Layer]
    region: Region | None = None
    skips: tuple[str, ...] = ()  # Tensors that a residual Add reads quantized.

    @property
    def channels(self) -> dict[str, tuple[int, int]]:
        """For each quantized tensor, the number of its channels and their axis."""
        of_region = dict.fromkeys(self.region.tensors, (self.region.channels, 1)) if self.region else {}
        return of_region | {layer.input: (layer.input_channels, layer.channel_axis) for layer in self.layers}

    @property
    def distinct_readers(self) -> list[Layer]:
        return list({input_key(layer): layer for layer in self.layers}.values())

    @property
    def wanted_rows(self) -> int:
        terms = [layer.multiply_adds_per_value for layer in self.layers if layer.op == "Conv"]
        is_wide = min(terms, default=0) >= Thresholds.wide_terms
        return Thresholds.wide_rows if is_wide else Thresholds.tuning_rows

    @property
    def convolves_a_relu(self) -> bool:
        """Held-out pictures show such a unit best smoothed by its inputs' peaks alone, and seldom clipped."""
        is_rectified = bool(self.region and (self.region.shiftable or self.region.paddable))
        return is_rectified and all(layer.op == "Conv" for layer in self.layers)

    @property
    def weighs_weights(self) -> bool:
        """Whether smoothing heeds their peaks. Depthwise ones have a scale for each input channel anyway."""
        return not (
            self.convolves_a_relu or all(layer.groups == layer.input_channels for layer in self.layers)
        )

    @property
    def can_centre(self) -> bool:
        """Padding would not be centred with the rest, and a residual Add has no bias."""
        region = self.region
        if region is None or region.shiftable or self.skips or len(region.tensors) > 1:
            return False
        return region.readers == self.layers and all(
            not (layer.is_padded or region.is_fused) if layer.op == "Conv" else layer.channel_axis == -1
            for layer in self.layers
        )


def find_units(model: ir.Model, placement: Placement) -> list[Unit]:
    nodes = nodes_by_name(model)
    tunable = [
        layer
        for layer in placement.layers
        if is_one_matrix(layer) and not shares_weight(layer, nodes[layer.name])
    ]
    layer_names = {layer.name for layer in placement.layers}
    skips = {edge.tensor for edge in placement.edges if edge.node not in layer_names}
    units = []
    for region in find_regions(model, placement):
        layers = [layer for layer in region.readers if layer.name in layer_names]
        if all(layer in tunable for layer in layers):
            own_skips = tuple(name for name in region.tensors if name in skips and region.folds)
            units.append(Unit(layers, region, own_skips))
    taken = {layer.name for unit in units for layer in unit.layers}
    return units + [Unit([layer]) for layer in tunable if layer.name not in taken]


def input_key(layer: Layer) -> tuple[str, int]:
    """Layers with one key, such as attention's three projections, multiply the same vectors."""
    return layer.name if layer.op == "Conv" else layer.input, layer.channel_axis


class _Fitted:
    def __init__(self, layer: Layer, weight: Array, moments: Moments, gptq: Gptq) -> None:
        self.layer, self.mean, self.gptq = layer, moments.mean, gptq
        self._xp = xp = library_of(weight)
        self.matrix = as_matrix(layer, weight).astype(np.float32, copy=False)
        groups, outputs, _ = self.matrix.shape
        by_channel = self.matrix.reshape(groups, outputs, layer.input_channels // groups, -1)
        self._peaks = abs(by_channel).max(3)  # [groups, outputs, channels]
        self.loudest = on_host(self._peaks.max(1)).ravel()
        # How much each channel's noise counts.
        self.energy = on_host((self.matrix * self.matrix).sum(1)).reshape(layer.input_channels, -1).sum(1)
        self.signal = float(self.energy @ moments.variances.reshape(layer.input_channels, -1).mean(1)) + 1e-30
        self._mixed = self.matrix[0]
        if layer.op != "Conv" and outputs > _MIXTURES:
            signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (_MIXTURES, outputs))
            self._mixed = xp.asarray(signs / math.sqrt(_MIXTURES)) @ self._mixed

    def steps(self, divisors: Array, grid: Grid) -> Array:
        peaks = (self._peaks * self._xp.asarray(divisors.reshape(self.layer.groups, 1, -1))).max(2)
        return np.asarray(np.maximum(on_host(peaks) / grid.limit, np.finfo(np.float32).tiny))

    def noise(self, errors: Array, clipped: Array, divisors: Array) -> float:
        """The share of the output's power that clipping and rounding add, after bias correction."""
        if self.layer.op == "Conv":
            from_inputs = float(self.energy @ _variances(errors))
        else:  # Errors of small values that all round alike are correlated, and the product shows it.
            from_inputs = float(_variances(errors @ self._mixed.T).sum())
        spread = (self.gptq.residuals / np.square(per_column(self.layer, divisors))).sum(1)
        from_weights = float(np.square(self.steps(divisors, INT8)).sum(1) @ spread) / 12
        return (from_inputs + float(self.energy @ clipped) + from_weights) / self.signal


def _decibels(power: float) -> float:
    return float(10 * np.log10(power + 1e-30))


def _mean_squares(rows: Array) -> Array:
    return np.asarray(on_host((rows * rows).sum(0)) / len(rows))


def _variances(rows: Array) -> Array:
    return _mean_squares(rows - library_of(rows).divide(rows.sum(0), np.float32(len(rows))))


class Tuner:
    """`shrink_only` keeps activations from growing, for a model that already runs in FP16."""

    def __init__(
        self,
        unit: Unit,
        weights: Mapping[str, Array],
        channels: Mapping[str, Channels],
        moments: Mapping[tuple[str, int], Moments],
        shrink_only: bool,
    ) -> None:
        self._unit, self._channels, self._shrink_only = unit, channels, shrink_only
        self.rows = {name: seen.rows for name, seen in channels.items()}
        self._known_noises: dict[Choice | None, list[float]] = {}
        factored = {key: Gptq(each) for key, each in moments.items()}
        self._fitted = [
            _Fitted(layer, weights[layer.name], moments[input_key(layer)], factored[input_key(layer)])
            for layer in unit.layers
        ]

    def choose(self) -> Choice | None:
        """The one that adds least noise. None if smoothing is not worth it."""
        if self._unit.region is None or not self._fitted:
            return self._least
        centrings = (False, True) if self._unit.can_centre else (False,)
        best = min(map(self._best_strength, centrings), key=self._cost)
        return best if self._cost(best) < self._noise_db(self._least) else self._least

    @property
    def _least(self) -> Choice | None:
        """A shift costs nothing, and goes with every choice."""
        return (0, False) if self._unit.region and self._unit.region.shiftable else None

    def _best_strength(self, centred: bool) -> Choice:
        """The cost has one dip, so strengths are tried in order for as long as it falls."""
        best, *others = ((strength, centred) for strength in Thresholds.strengths)
        for choice in others:
            if self._cost(choice) >= self._cost(best):
                break
            best = choice
        return best

    def _cost(self, choice: Choice) -> float:
        """The noise in dB, with what the change must earn."""
        (strength, centred), region = choice, self._unit.region
        assert region is not None
        cost = self._noise_db(choice) + Thresholds.clipping_risk_db * max(strength - 0.5, 0)
        cost += Thresholds.worth_folding_db if region.folds else Thresholds.worth_a_node_db
        cost += (Thresholds.worth_a_node_db if region.folds else Thresholds.worth_folding_db) * centred
        return cost + Thresholds.worth_a_pair_db * region.parts_a_pair

    def fit(self, choice: Choice | None) -> tuple[Rescaling, dict[str, float]]:
        """The rescaling, and the greatest magnitude that each tensor then reaches on the tuning samples."""
        rescaling, region = self._rescaling(choice), self._unit.region
        ranges = {name: float(abs(rescaling(seen.extremes)).max()) for name, seen in self._channels.items()}
        if choice and region and region.shiftable:
            shifts = {}
            for name in region.shiftable:
                shifts[name], ranges[name] = shift_and_range(ranges[name])
            rescaling = replace(rescaling, shifts=shifts)
        elif choice and len(ranges) == 1:
            rescaling = self._backgrounds.aligned(rescaling, *ranges.values())
        return rescaling, ranges

    @cached_property
    def _backgrounds(self) -> Backgrounds:
        ((name, seen),) = self._channels.items()
        return Backgrounds(on_host(self.rows[name][:_BACKGROUND_ROWS]), seen.extremes)

    def _rescaling(self, choice: Choice | None, half: int | None = None) -> Rescaling:
        """Fitted to all the tuning samples, or to one half of them."""
        strength, centred = choice or (0, False)
        extremes = [seen.extremes if half is None else seen.halves[half] for seen in self._channels.values()]
        unscaled = Rescaling(np.ones_like(extremes[0][0]), extremes[0].mean(0) if centred else None)
        if not strength:
            return unscaled
        reach = _relative([np.abs(unscaled(each)).max(0) for each in extremes])
        divisors = reach**strength
        if self._unit.weighs_weights:
            divisors /= _relative([fitted.loudest for fitted in self._fitted]) ** (1 - strength)
        divisors /= divisors.min() if self._shrink_only else np.exp(np.log(divisors).mean())
        return Rescaling(divisors.astype(np.float32), unscaled.centres)

    def weights(self, rescaling: Rescaling, grid: Grid) -> dict[str, tuple[Array, Array]]:
        """For each layer, its weight's codes and the mean of the vectors that they multiply."""
        tuned = {}
        for fitted in self._fitted:
            layer, divisors = fitted.layer, rescaling.divisors
            columns, centres = per_column(layer, divisors), rescaling.of(layer.input).centres
            codes = fitted.gptq.round(fitted.matrix, fitted.steps(divisors, grid), columns, grid)
            mean = fitted.mean if centres is None else fitted.mean - per_column(layer, centres)
            tuned[layer.name] = from_matrix(layer, codes), mean / columns
        return tuned

    def layer_db(self, choice: Choice | None) -> dict[str, float]:
        """The signal to noise that is expected at each layer's own output, in INT8."""
        noises = zip(self._unit.layers, self._noises(choice), strict=False)
        return {layer.name: -_decibels(noise) for layer, noise in noises}

    def _noise_db(self, choice: Choice | None) -> float:
        return _decibels(sum(self._noises(choice)))

    def _noises(self, choice: Choice | None) -> list[float]:
        """Of each layer, then of each skip connection."""
        if choice in self._known_noises:
            return self._known_noises[choice]
        (rescaling, ranges), errors = self.fit(choice), {}
        for name, amax in ranges.items():
            rows = rescaling.of(name)(self.rows[name])
            errors[name] = INT8.rounding_errors(rows, amax / INT8.limit)
            errors[name] *= library_of(rows).asarray(rescaling.divisors)
        clipped = self._clipping(choice)
        noises = [
            fitted.noise(errors[fitted.layer.input], clipped[fitted.layer.input], rescaling.divisors)
            for fitted in self._fitted
        ]
        for name in self._unit.skips:
            power = _mean_squares(self.rows[name]).sum() + 1e-30
            noises.append(float((_mean_squares(errors[name]) + clipped[name]).sum() / power))
        self._known_noises[choice] = noises
        return noises

    def _clipping(self, choice: Choice | None) -> dict[str, Array]:
        """Each channel's mean squared error from clipping on new data, as one half is to the other.

        A neuron that fires for one kind of input is quiet on most samples, and must not be scaled as if it
        always were.
        """
        clipped = {name: np.zeros(seen.halves.shape[2]) for name, seen in self._channels.items()}
        together = Thresholds.overshoots_together[self._unit.convolves_a_relu]
        for half in (0, 1) if all(all(seen.positions) for seen in self._channels.values()) else ():
            rescaling = self._rescaling(choice, half)
            for name, seen in self._channels.items():
                reach = np.abs(rescaling(seen.halves)).max(1)
                overshoot = np.maximum(reach[1 - half] - reach[half].max(), 0) * rescaling.divisors
                positions = seen.positions[1 - half]
                clipped[name] += np.square(overshoot) * min(together / positions, 1) / 2
        return clipped


def _relative(peaks: list[Array]) -> Array:
    """Each channel's greatest share of any of these vectors' maxima.

    A channel that was quiet on the tuning samples may not stay so, hence the floor.
    """
    shares = np.max([each / max(each.max(), 1e-30) for each in peaks], axis=0)
    return np.asarray(np.maximum(shares, max(np.median(shares) / 4, 1e-3)))
