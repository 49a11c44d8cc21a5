"""One way to quantize a model, and how it did."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from calibrant.hardware.targets import Precision
from calibrant.manifest import QualityReport
from calibrant_workers.quantization.grids import FORMATS, Format
from calibrant_workers.quantization.scheme import Quantizer, Scheme
from calibrant_workers.quantization.thresholds import Thresholds
from calibrant_workers.search.tuned_file import load_tuned
from calibrant_workers.stats.histogram import Statistics
from calibrant_workers.stats.methods import derive_amax


@dataclass(frozen=True)
class Recipe:
    precision: Precision
    method: str  # Of the ranges of tensors that are not smoothed.
    ranges: Mapping[str, float]  # After smoothing, by the tensor's name before it.
    float_tensors: Mapping[str, str] = field(default_factory=dict)  # The reason, by name.
    float_layers: Mapping[str, str] = field(default_factory=dict)
    tuned: tuple[Path, ...] = ()  # On disk, since the weights of all recipes would fill the memory.
    blocks: Mapping[str, Path] = field(default_factory=dict)  # By layer: its tuned weight, in blocks.
    refitted: tuple[str, ...] = ()  # Layers whose weights make up for the noise before them.
    pads: bool = False  # Shifts before padding too.
    smoothed: tuple[str, ...] = ()  # The tensors.
    smoothed_method: str = "sample max"  # Of their ranges. That is the greatest on the tuning samples.
    strengths: Mapping[str, float] = field(default_factory=dict)  # By region.
    layer_db: Mapping[str, float] = field(default_factory=dict)  # Estimated, at each layer's own output.

    @classmethod
    def from_statistics(cls, precision: Precision, method: str, statistics: Statistics) -> Self:
        ranges, float_tensors = {}, {}
        for name, stats in statistics.items():
            amax = derive_amax(stats, method, precision)
            if stats.carries_mask:
                float_tensors[name] = "carries a mask, which clamping would let leak"
            elif amax is None:
                float_tensors[name] = "never held a finite value"
            elif amax == 0:
                float_tensors[name] = "was zero throughout"
            else:
                ranges[name] = amax
        return cls(precision, method, ranges, float_tensors)

    @property
    def format(self) -> Format:
        return FORMATS[self.precision]

    @property
    def label(self) -> str:
        parts = [self.method]
        if self.smoothed:
            parts.append(f"smoothing with {self.smoothed_method}")
        if self.tuned and self.format.activations:
            parts.append("tuned weights and biases")
        if self.pads:
            parts.append("shifts before padding")
        for layers, how in ((self.float_layers, f"kept in {self.format.wider}"), (self.refitted, "refitted")):
            if count := len(layers):
                parts.append(f"{count} layer{'s' * (count > 1)} {how}")
        return ", ".join(parts)

    def scheme(self, keep_float: Sequence[str]) -> Scheme:
        tuned = load_tuned(self.tuned, self.format.weights)
        floats = self.float_tensors, self.float_layers
        return Scheme(
            self.format,
            self.ranges,
            keep_float,
            *floats,
            tuned.rescalings,
            tuned.layers,
            self.pads,
            blocks=self.blocks,
        )


class Standing(NamedTuple):
    """Of a recipe, after some of the samples."""

    rank: tuple[bool, float, float]
    sqnr_db: tuple[float, ...]  # Of each sample so far, if the outputs have a row for each.


@dataclass(frozen=True, eq=False)
class Trial:
    """How a recipe did on the evaluation samples."""

    recipe: Recipe
    quality: QualityReport
    passed: bool
    is_sure: bool  # No limit lies within its figure's confidence interval.
    margin_db: float  # Of the output that is nearest to its limit.
    typical_db: float
    closeness: float | None  # To the float model, in what the task's limits rest on, in dB.
    standings: Sequence[Standing] = ()  # After each round of its race.
    dropped: bool = False  # It was stopped early, and its figures are of the samples until then.

    @property
    def score_db(self) -> float:
        return self.margin_db if self.closeness is None else self.closeness

    @property
    def is_noisy(self) -> bool:
        """By the low end of its confidence interval, since a few hard samples may hold most of the error."""
        db, interval = self.quality.sqnr_db, self.quality.intervals.get("sqnr_db")
        return db is not None and (interval[0] if interval else db) < Thresholds.noisy_db

    @property
    def rank(self) -> tuple[bool, float, float]:
        return self.passed, min(self.margin_db, 0), self.score_db


@dataclass(frozen=True)
class Candidate:
    """A recipe that leads, with the work of applying it to the model."""

    recipe: Recipe
    quantizer: Quantizer
    trial: Trial | None = None  # None until a race has been run.
