"""The engines that one target's build compares: its candidates, and the FP16 one that they have to beat."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from calibrant.errors import CalibrantError, TransientError
from calibrant.hardware.machine import Machine
from calibrant.hardware.targets import Precision
from calibrant.record import Problem
from calibrant.spec.build import BuilderOptions
from calibrant.spec.engines import EngineRequest
from calibrant.spec.shapes import Profile, ShapeRange
from calibrant_workers.engines.builder import Built, build_engine
from calibrant_workers.engines.inspection import execution_obstacle, inspect_engine
from calibrant_workers.engines.kernels import Kernel, is_whole
from calibrant_workers.engines.library import Library
from calibrant_workers.engines.products import Product, completed, products_of
from calibrant_workers.engines.roofline import card_for, estimate_seconds, quantized_share
from calibrant_workers.graph.files import load_model, save_model
from calibrant_workers.pipeline.execution import time_in_turn
from calibrant_workers.pipeline.state import BuildableGraph, FlowState
from calibrant_workers.pipeline.task import Task
from calibrant_workers.pipeline.timing_caches import cache_key, load_timings, save_timings
from calibrant_workers.quantization.activation_profile import ActivationProfile
from calibrant_workers.quantization.baseline import to_baseline
from calibrant_workers.quantization.sparsity import has_sparse_weights
from calibrant_workers.quantization.variants import variant_for, without_attention
from calibrant_workers.resources import thread_count

Result = TypeVar("Result")


@dataclass
class Site:
    """One target's build, on this worker."""

    task: Task
    state: FlowState
    request: EngineRequest
    profiles: list[Profile]
    options: BuilderOptions
    library: Library
    machine: Machine
    warnings: list[Problem] = field(default_factory=list)

    @property
    def is_classic(self) -> bool:
        return self.request.runtime == "tensorrt"

    @functools.cached_property
    def is_sparse(self) -> bool:
        return has_sparse_weights(load_model(self.task.fetch_model(self.state.plan.model)))

    @property
    def has_varying_lengths(self) -> bool:
        return any(span.min[1:] != span.max[1:] for profile in self.profiles for span in profile.values())

    @property
    def not_executed_because(self) -> str | None:
        obstacle = execution_obstacle(self.request.runtime, self.request.capability, self.machine.gpu)
        return obstacle or (None if self.options.execute else "builder.execute is false")

    def contender(self, precision: Precision) -> "Contender":
        """The first graph for this runtime and GPU that the builder takes as it was meant."""
        if precision == "fp16":
            return self.baseline
        request, standard = self.request, self.state.graphs[precision]
        name = variant_for(request.runtime, request.capability, request.version, precision).name
        for graph in filter(None, map(standard.variants.get, (name, without_attention(name)))):
            contender = Contender(self, self.task.fetch_model(graph.model), graph)
            if not (fault := contender.fault):
                return contender
            message = f"{graph.model.name} is not used for {request.gpu}, since {fault}; a plainer graph is"
            self.warnings.append(Problem(code="graph_not_fused", message=message))
        return Contender(self, self.task.fetch_model(standard.model), standard)

    @functools.cached_property
    def baseline(self) -> "Contender":
        task, state = self.task, self.state
        if graph := state.graphs.get("fp16"):
            return Contender(self, task.fetch_model(graph.model), graph)
        model = load_model(task.fetch_model(state.plan.model))
        to_baseline(
            model,
            task.load(state.activation_profile, ActivationProfile).peaks if state.activation_profile else {},
        )
        save_model(model, path := task.scratch / "baseline.onnx")
        return Contender(self, path, None)

    def build(self, model: Path, profiles: list[Profile]) -> Built:
        build = functools.partial(
            build_engine,
            self.library,
            model,
            self.request.capability,
            profiles,
            self.options,
            scratch=self.task.scratch,
            is_sparse=self.is_sparse,
            threads=thread_count(self.task.settings),
        )
        return self._with_timings(build) if self.is_classic and self.options.timing_cache else build()

    def _with_timings(self, build: Callable[[bytes], Built]) -> Built:
        task = self.task
        key = cache_key(self.machine, self.options.hardware_compatibility, task.cache_scope)
        try:
            # The shared timings may be what ended an earlier attempt.
            built = build(load_timings(task.store, key) if task.attempt == 1 else b"")
        except CalibrantError as error:
            if error.code != "timing_cache_refused":
                raise
            message = f"built without the timing cache: {error}"
            self.warnings.append(Problem(code="timing_cache_refused", message=message))
            built = build(b"")
        try:
            if built.timing_cache is not None:
                save_timings(task.store, key, built.timing_cache)
        except CalibrantError as error:
            task.log(f"the timing cache was not saved: {error}")
        return built


@dataclass
class Contender:
    site: Site
    path: Path
    graph: BuildableGraph | None  # None for a baseline that is only timed.

    @functools.cached_property
    def built(self) -> Built:
        return self.site.build(self.path, self.site.profiles[: None if self.graph else 1])

    @functools.cached_property
    def logged(self) -> list[Kernel] | None:
        """For all shapes, where the builder logs them."""
        return completed(self.built.logged, self._products)

    @functools.cached_property
    def kernels(self) -> list[Kernel] | None:
        """At the first profile's `opt` shapes."""
        return completed(self._account, self._products)

    @functools.cached_property
    def _products(self) -> dict[str, Product]:
        return products_of(load_model(self.path))

    @property
    def quantized_share(self) -> float | None:
        """Of the multiply-adds. Where the builder does not tell, the graph's share is the most it can be."""
        assert self.graph is not None
        share = quantized_share(self.kernels or self.logged, self.graph.quality.precision)
        return self.graph.quality.quantized_share if share is None else share

    @functools.cached_property
    def _account(self) -> list[Kernel] | None:
        site = self.site
        first = next(iter(site.profiles), {})
        if site.is_classic:
            shapes = {
                each.name: first[each.name].opt
                for each in site.state.plan.inputs
                if each.is_dynamic and not each.is_shape
            }
            return inspect_engine(site.library, self.built.plan, shapes)
        # The log has sizes only where the profile fixes them.
        fixed = [{name: ShapeRange(min=each.opt, opt=each.opt, max=each.opt) for name, each in first.items()}]
        if not first or fixed == site.profiles:
            return self.built.logged
        return self._aside(lambda: site.build(self.path, fixed).logged)

    @property
    def fault(self) -> str | None:
        """What keeps a builder's own variant from being used."""
        assert self.graph is not None
        if self.graph.attention and self.site.library.is_weakly_typed and self.site.has_varying_lengths:
            return f"{self.site.library} gives wrong results for quantized attention whose length varies"
        try:
            accounts = [self.logged, self.kernels]
        except TransientError:
            raise
        except CalibrantError as error:
            return error.message[:300]
        is_hidden = self._account and not is_whole(self._account)  # In an opaque layer.
        fused = [
            sum(each.kind == "attention" and each.is_eight_bit for each in kernels)
            for kernels in accounts
            if kernels and not is_hidden
        ]
        is_lost = self.built.logged and not self.kernels  # The builder failed at fixed shapes.
        if self.graph.attention and (
            is_lost or min(fused, default=self.graph.attention) < self.graph.attention
        ):
            return f"{self.site.library} does not fuse its quantized attention"
        return None

    @functools.cached_property
    def speedup(self) -> dict[str, Any]:
        site, value = self.site, None
        is_fp16 = self.graph is not None and self.graph.quality.precision == "fp16"
        if not site.not_executed_because:
            own = self.built.plan
            value = 1.0 if is_fp16 else self._aside(lambda: self._measured(own))
        if value:
            return {"over": "fp16", "value": round(value, 2), "basis": "measured"}
        card = card_for(site.request.gpu)
        seconds = estimate_seconds(self.kernels, card)
        of_fp16 = (
            seconds
            if is_fp16
            else seconds and self._aside(lambda: estimate_seconds(site.baseline.kernels, card))
        )
        if not (seconds and of_fp16):
            return {"over": "fp16", "value": None, "basis": "unknown"}
        return {"over": "fp16", "value": round(of_fp16 / seconds, 2), "basis": "estimated", "card": card.name}

    def _measured(self, plan: memoryview) -> float:
        site = self.site
        own, of_fp16 = time_in_turn(
            site.task, site.state, site.library, [plan, site.baseline.built.plan], site.profiles
        )
        return of_fp16 / own if own else 0

    def _aside(self, work: Callable[[], Result]) -> Result | None:
        """What only informs must not fail the target, or fill its log."""
        log = self.site.library.log
        length, failure = len(log), []
        try:
            return work()
        except TransientError:
            raise
        except CalibrantError as error:
            failure.append(f"[WARNING] while comparing with FP16: {error}")
        finally:
            log[length:] = failure
        return None
