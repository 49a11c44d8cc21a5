"""Verifying a published engine on this machine's GPU, for `calibrant verify` and for a fleet's workers.

Deployers run this with only calibrant[runtime], so it imports neither ONNX nor ONNX Runtime.
"""

import hashlib
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.catalog import Verification
from calibrant.errors import CalibrantError, TransientError
from calibrant.hardware.deployer import driver_version
from calibrant.manifest import Engine, Manifest, OutputQuality, QualityReport, part_path
from calibrant.runtime.device import Device, device_memory
from calibrant.runtime.plans import open_plan
from calibrant.runtime.runner import EngineRunner, latencies_in_turn
from calibrant.spec.build import BuilderOptions
from calibrant.spec.shapes import Profile, ShapeRange
from calibrant_workers.arrays import Arrays
from calibrant_workers.engines.feeds import at_optimum, fit
from calibrant_workers.engines.library import Library
from calibrant_workers.engines.reference import REFERENCE_NAME, limits_for, load_reference
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.evaluation.gate import Verdict, checks_of, sqnr_limits
from calibrant_workers.evaluation.matching import aligned
from calibrant_workers.evaluation.noise import Noise
from calibrant_workers.signature import OutputSpec, TensorSpec

_FP16_GRAPH = "model.fp16.onnx"


@dataclass
class Proof:
    manifest: Manifest
    engine: Engine
    read: Callable[[str], bytes]  # One of the job's files, by its path.
    library: Library
    device: Device
    plugin_dir: Path | None = None

    def run(self, plan: bytes, *, against_fp16: bool = True) -> Verification:
        """`plan` is held to all that the manifest says of the engine."""
        self.library.load_plugins(self.engine.details.get("plugins", []), self.plugin_dir)
        result = Verification(
            job=self.manifest.job,
            sha256=hashlib.sha256(plan).hexdigest(),
            gpu=self.device.name,
            driver=driver_version(),
            runtime=self.library.runtime,
            runtime_version=self.library.version,
            passed=False,
        )
        try:
            with device_memory(self.device) as memory, open_plan(self.library, plan, memory) as runner:
                result = self._judged(result, runner)
                return self._against_fp16(result, runner) if result.passed and against_fp16 else result
        except CalibrantError as error:
            if error.code not in ("wrong_engine", "input_mismatch", "engine_failed"):
                raise
            return result.replace(passed=False, misses=[error.message])

    @cached_property
    def _reference(self) -> list[ReferenceBatch]:
        return load_reference(self._read(REFERENCE_NAME)) if self._has(REFERENCE_NAME) else []

    @cached_property
    def _inputs(self) -> list[TensorSpec]:
        return [TensorSpec.model_validate(each) for each in self._provenance["inputs"]]

    @cached_property
    def _outputs(self) -> list[OutputSpec]:
        return [OutputSpec.model_validate(each) for each in self._provenance["outputs"]]

    @cached_property
    def _profiles(self) -> list[Profile]:
        given = self.engine.details.get("profiles") or [{}]
        return [{name: ShapeRange.model_validate(ends) for name, ends in each.items()} for each in given]

    @property
    def _provenance(self) -> dict[str, Any]:
        return (self.manifest.parts[self.engine.part] if self.engine.part else self.manifest).provenance

    def _has(self, path: str) -> bool:
        return any(file.path == part_path(self.engine.part, path) for file in self.manifest.files)

    def _read(self, path: str) -> bytes:
        return self.read(part_path(self.engine.part, path))

    def _usual_feeds(self, profile: Profile) -> Arrays:
        return at_optimum(profile, self._inputs, next((each.inputs for each in self._reference), None))

    def _judged(self, result: Verification, runner: EngineRunner) -> Verification:
        found = sorted(runner.inputs), sorted(runner.outputs), len(runner.profiles)
        names = (sorted(each.name for each in side) for side in (self._inputs, self._outputs))
        if found != (wanted := (*names, len(self._profiles))):
            words = "takes {} and gives {} in {} profile(s)".format
            return result.replace(misses=[f"the engine {words(*found)}, but the job's {words(*wanted)}"])
        quality, figures, samples = self.manifest.quality_of(self.engine), [], 0
        misses: list[str] = []
        for index, profile in reversed(list(enumerate(self._profiles))):  # The first is left to be timed.
            runner.use_profile(index)
            fitting = (fit(each, profile, self._inputs, self._outputs) for each in self._reference)
            batches = [batch for pieces in fitting for batch in pieces if batch.outputs]
            outputs, limits = self._compare(runner, batches), limits_for(quality, batches)
            report = QualityReport(precision=self.engine.precision, measured=True, outputs=outputs)
            missed = Verdict(report, checks_of(report, limits)).misses
            missed = missed or _nans(runner.run(self._usual_feeds(profile)), self._reference)
            misses[:0] = [f"in profile {index + 1}, " * (len(self._profiles) > 1) + each for each in missed]
            figures += [outputs[name].sqnr_db for name in sqnr_limits(outputs, limits)]
            samples = max(samples, sum(batch.samples for batch in batches))
        return result.replace(
            passed=not misses,
            misses=misses,
            samples=samples,
            sqnr_db=min(figures, default=None),
            latency_ms=None if misses else round(latencies_in_turn([runner])[0], 4),
        )

    def _compare(self, runner: EngineRunner, batches: Sequence[ReferenceBatch]) -> dict[str, OutputQuality]:
        noise = {each.name: Noise(each) for each in self._outputs}
        axes = {each.name: each.entries_axis for each in self._outputs if each.entries_axis is not None}
        for batch in batches:
            expected, actual = aligned(batch.outputs, runner.run(batch.inputs), axes, batch.rows)
            for name, wanted in expected.items():
                noise[name].add(wanted, actual[name], batch.parts.get(name), batch.samples, batch.rows)
        return {name: each.quality() for name, each in noise.items() if each}

    def _against_fp16(self, result: Verification, runner: EngineRunner) -> Verification:
        if self.engine.precision == "fp16":
            return result
        try:
            with ExitStack() as stack:
                memory = stack.enter_context(device_memory(self.device))
                other = stack.enter_context(EngineRunner(self.library, self._fp16_plan(), memory))
                other.run(self._usual_feeds(self._profiles[0]))
                own, of_fp16 = latencies_in_turn([runner, other])
        except TransientError:
            raise
        except CalibrantError as error:
            return result.replace(no_speedup_because=error.message)
        return result.replace(latency_ms=round(own, 4), speedup=round(of_fp16 / own, 2) if own else None)

    def _fp16_plan(self) -> bytes | memoryview:
        """The job's own for this GPU, or else one that is built now."""
        kind = {"part", "target", "runtime", "runtime_version"}
        for other in self.manifest.engines:
            is_alike = other.model_dump(include=kind) == self.engine.model_dump(include=kind)
            if other.path and other.precision == "fp16" and is_alike:
                return self.read(other.path)
        if not self._has(_FP16_GRAPH):
            raise CalibrantError("not_found", "the job has no FP16 engine or graph")
        try:
            from calibrant_workers.engines.builder import build_engine
        except ImportError:
            raise CalibrantError(
                "missing_dependency", "building an FP16 engine needs calibrant[gpu]"
            ) from None
        options = BuilderOptions.model_validate(self.manifest.provenance["spec"].get("builder", {}))
        with tempfile.TemporaryDirectory() as folder:
            for name in filter(self._has, (_FP16_GRAPH, f"{_FP16_GRAPH}.data")):
                Path(folder, name).write_bytes(self._read(name))
            graph = Path(folder, _FP16_GRAPH)
            return build_engine(self.library, graph, self.device.capability, self._profiles[:1], options).plan


def _nans(outputs: Arrays, reference: Sequence[ReferenceBatch]) -> list[str]:
    """At the `opt` shapes there is nothing to compare with, and a mask may be infinite on purpose."""
    return [
        f'output "{name}" has NaN at the opt shapes'
        for name, array in outputs.items()
        if np.isnan(array).any()
        and not any(np.isnan(batch.outputs.get(name, 0)).any() for batch in reference)
    ]
