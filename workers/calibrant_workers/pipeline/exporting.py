"""The exports that a job asks for, from its ranges and engines."""

from collections.abc import Callable, Iterable, Sequence

from calibrant.artifacts.ranges import Ranges
from calibrant.hardware.targets import version_numbers
from calibrant.manifest import Engine, QualityReport
from calibrant.record import Problem
from calibrant_workers.exports.ort_table import write_table
from calibrant_workers.exports.triton import scalars, write_repositories
from calibrant_workers.exports.trt_cache import write_cache
from calibrant_workers.pipeline.state import FlowState
from calibrant_workers.pipeline.task import Task
from calibrant_workers.wording import listing

_DEFAULT_CACHE_VERSION = "10.4.0"
_ARBITRARY_RANGE = 1.0

Warn = Callable[[str, str], None]  # A code and a message.


def ranges_failed(qualities: Iterable[QualityReport]) -> bool:
    """Scales that missed the gate must not reach another tool's build, which would be in INT8."""
    passed = {quality.precision: quality.passed for quality in qualities}
    return passed.get("int8", passed.get("fp8")) is False


def write_exports(task: Task, state: FlowState) -> FlowState:
    if state.error:
        return state
    files, wanted, warnings = dict(state.artifacts), task.spec.exports, []

    def warn(code: str, message: str) -> None:
        warnings.append(Problem(code=code, message=message))

    on_gpu = [e.error and e.error.code == "quality_gate" for e in state.engines if e.precision == "int8"]
    failed = ranges_failed(graph.quality for graph in state.graphs.values()) or (on_gpu and all(on_gpu))
    if task.spec.exports_ranges and failed:
        warn(
            "export_skipped", "no calibration cache or table was written: its ranges missed the quality gate"
        )
    elif task.spec.exports_ranges and (ranges := _ranges(task, state, warn)):
        if "trt-cache" in wanted:
            cache = write_cache(_on_one_line(ranges, warn), _cache_version(task, state.engines))
            files["calibration.cache"] = task.save("calibration.cache", cache)
        if "ort-table" in wanted:
            files["calibration.flatbuffers"] = task.save("calibration.flatbuffers", write_table(ranges))
    if "triton" in wanted and (unloadable := scalars(state.plan.inputs, state.plan.outputs)):
        cause = f"Triton takes no scalar, so give {listing(unloadable)} an axis of 1"
        warn("export_skipped", f"the Triton repository was not written: {cause}")
    elif "triton" in wanted:
        repositories = write_repositories(
            state.plan.name, state.engines, state.plan.inputs, state.plan.outputs
        )
        files |= {path: task.save(path, config) for path, config in repositories.configs.items()}
        files |= {path: files[plan] for path, plan in repositories.plans.items()}
        if not repositories.plans or any(e.path and e.runtime != "tensorrt" for e in state.engines):
            what = "leaves out the TensorRT-RTX engines" if repositories.plans else "was not written"
            cause = "Triton loads only engines built with runtime: tensorrt"
            warn("export_skipped", f"the Triton repository {what}: {cause}")
    return state.replace(artifacts=files).warn(*warnings)


def _ranges(task: Task, state: FlowState, warn: Warn) -> dict[str, float]:
    stored = state.artifacts.get("ranges.json")
    measured = (
        {name: tensor.amax for name, tensor in task.load(stored, Ranges).tensors.items()} if stored else {}
    )
    ranges = (state.plan.imported_ranges or {}) | measured
    # Other tools read the original graph, in which an input that now takes bytes is still the float tensor.
    original = {new: old for old, new in state.plan.provenance.get("float_inputs", {}).items()}
    ranges = {original.get(name, name): amax for name, amax in ranges.items()}
    if not ranges:
        warn("export_skipped", "no calibration cache or table was written: the job has no ranges")
    if blank := [name for name, amax in ranges.items() if not amax]:
        warn(
            "export_range_assumed",
            f"{listing(blank)} had no value but zero, NaN or a mask; since other tools need a range for "
            f"every tensor, the exports give {_ARBITRARY_RANGE:g}",
        )
    return {name: amax or _ARBITRARY_RANGE for name, amax in ranges.items()}


def _on_one_line(ranges: dict[str, float], warn: Warn) -> dict[str, float]:
    if broken := [name for name in ranges if "\n" in name or "\r" in name]:
        warn("export_skipped", f"calibration.cache cannot hold the line breaks in {listing(broken)}")
    return {name: amax for name, amax in ranges.items() if name not in broken}


def _cache_version(task: Task, engines: Sequence[Engine]) -> str:
    """TensorRT 11 reads no cache, so the header is for an earlier one that the job used or pinned."""
    known = [engine.runtime_version for engine in engines] + [target.version for target in task.spec.targets]
    readers = (version for version in known if version and (8, 6) <= version_numbers(version) < (11,))
    return task.spec.builder.cache_version or next(readers, _DEFAULT_CACHE_VERSION)
