"""What the search works with: a model, its samples, the limits, and a record of what has been found."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import wraps
from pathlib import Path
from types import ModuleType
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np
import onnx_ir as ir

from calibrant.spec import JobSpec
from calibrant.system.settings import Settings
from calibrant_workers.arrays import Arrays
from calibrant_workers.evaluation.batches import ReferenceBatch, StoredBatches
from calibrant_workers.evaluation.scoring import MetricConfig
from calibrant_workers.evaluation.simulation import Simulation, activations
from calibrant_workers.inference.gpu_memory import within_gpu_memory
from calibrant_workers.quantization.activation_profile import ActivationProfile
from calibrant_workers.quantization.scheme import Quantizer
from calibrant_workers.quantization.weight_only import WeightQuantizer
from calibrant_workers.resources import return_memory
from calibrant_workers.search.recipe import Recipe, Trial
from calibrant_workers.stats.histogram import Statistics

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")


@dataclass(frozen=True)
class CalibrationSet:
    samples: int
    statistics: Statistics
    draw: Callable[[int], Iterator[ReferenceBatch]]  # So many samples, at random.
    collect: Callable[[ir.Model, list[str], Settings], Statistics]  # Of another model's tensors.


@dataclass
class Monitor:
    """Tells a job's users how the search goes."""

    progress: Callable[[float], None]  # The share of the present step that is done.
    log: Callable[[str], None]
    on_step: Callable[[str | None, dict[str, float]], None]
    seconds: dict[str, float] = field(default_factory=dict)  # By step, without the steps inside it.
    _step: str | None = None
    _since: float = 0

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        outer = self._step
        self._switch(name)
        try:
            yield
        finally:
            return_memory()
            self._switch(outer)

    def _switch(self, name: str | None) -> None:
        now = time.monotonic()
        if self._step:
            self.seconds[self._step] = self.seconds.get(self._step, 0) + now - self._since
        self._step, self._since = name, now
        self.on_step(name, self.seconds)


@dataclass
class Notes:
    """What steps leave for later ones, and for the report."""

    trials: list[Trial] = field(default_factory=list)
    recovery: list[Trial] = field(default_factory=list)  # After a missed gate.
    tuning: StoredBatches | None = None
    unsmoothed: tuple[Path, ...] = ()  # Tuned weights, for a variant that gives up some smoothing.
    smoothed: Statistics = field(default_factory=dict)  # By each tensor's name before smoothing.
    sensitivity: dict[str, float] = field(default_factory=dict)  # The dB of each layer alone, worst first.


@dataclass(frozen=True)
class Bench:
    model: ir.Model  # In float. Only a clone may be changed.
    spec: JobSpec
    metric_config: MetricConfig
    settings: Settings
    scratch: Path
    monitor: Monitor
    calibration: CalibrationSet | None = None
    evaluation: StoredBatches | None = None  # With the float model's outputs.
    profile: ActivationProfile = field(default_factory=ActivationProfile)  # Of the float model on them.
    imported_ranges: Mapping[str, float] | None = None
    has_own_qdq: bool = False
    growth: tuple[float, float] = 1, 1  # How much shorter and longer than the data's an engine's inputs get.
    opt_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)  # The first profile's, by input.
    missed: Sequence[str] = ()  # The keys of the figures that recovery works toward.
    notes: Notes = field(default_factory=Notes)

    @property
    def budget(self) -> int:
        """How many more candidates may be tried, beside the first ranges."""
        searches = self.spec.method == "auto" and self.evaluation and self.imported_ranges is None
        return self.spec.search.max_candidates - 1 - len(self.notes.trials) if searches else 0

    @property
    def has_chosen(self) -> bool:
        """Whether evaluation samples had a say."""
        return len(self.notes.trials) > 1 or bool(self.notes.recovery)

    @property
    def samples(self) -> StoredBatches:
        assert self.evaluation is not None
        return self.evaluation

    def quantizer(self, recipe: Recipe) -> Quantizer:
        kind = Quantizer if recipe.format.activations else WeightQuantizer
        return kind(self.model, recipe.scheme(self.spec.keep_float))

    def simulate(self, model: ir.Model) -> Simulation:
        return Simulation(model, self.settings, self.scratch)

    def activations(
        self, model: ir.Model, names: list[str], batches: Iterable[ReferenceBatch], xp: ModuleType = np
    ) -> Iterator[Arrays]:
        return activations(model, names, batches, self.settings, self.scratch, xp)


Work = Callable[Concatenate[Bench, Arguments], Answer]


def step(name: str) -> Callable[[Work[Arguments, Answer]], Work[Arguments, Answer]]:
    """Shows and times the work under that name. If it fills the GPU, it is run again on the CPU."""

    def wrap(work: Work[Arguments, Answer]) -> Work[Arguments, Answer]:
        @wraps(work)
        def run(bench: Bench, /, *arguments: Arguments.args, **named: Arguments.kwargs) -> Answer:
            with bench.monitor.step(name):
                return within_gpu_memory(
                    lambda settings: work(replace(bench, settings=settings), *arguments, **named),
                    bench.settings,
                    bench.monitor.log,
                )

        return run

    return wrap
