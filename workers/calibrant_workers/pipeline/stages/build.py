"""Build one engine for each distinct target. Each fails alone, with its log and environment."""

import sys
import time

from calibrant.errors import CalibrantError
from calibrant.hardware.machine import Machine
from calibrant.hardware.targets import RUNTIME_NAMES, build_queue, incompatibility
from calibrant.record import Problem
from calibrant.spec.engines import EngineRequest, request_engines
from calibrant.spec.shapes import Profile
from calibrant_workers.engines.library import Library
from calibrant_workers.engines.probe import this_host
from calibrant_workers.graph.profiles import resolve_profiles
from calibrant_workers.pipeline.cards import card_by_card, other_card_warnings, widened
from calibrant_workers.pipeline.choice import BuildResult, fastest_engine, ruled_out
from calibrant_workers.pipeline.contenders import Site
from calibrant_workers.pipeline.parts import may_take_fp16
from calibrant_workers.pipeline.state import FlowState
from calibrant_workers.pipeline.task import Order, Task
from calibrant_workers.wording import listing


class BuildOrder(Order):
    request: EngineRequest
    profiles: list[Profile]


def split(task: Task, state: FlowState) -> list[BuildOrder]:
    """Only the builds that can succeed; `join` reports the others."""
    wanted = [request for request in _requests(task, state) if not _refusal(task, state, request)]
    profiles = resolve_profiles(state.plan.profiles, state.plan.inputs, state.spans) if wanted else []
    return [
        BuildOrder(
            label=request.folder,
            queue=build_queue(request.runtime, request.capability, request.version, request.card),
            needs=_worker_for(request),
            request=request,
            profiles=profiles,
        )
        for request in wanted
    ]


def join(task: Task, state: FlowState, results: list[BuildResult | Problem]) -> FlowState:
    builds, to_build = iter(results), []
    for request in _requests(task, state):
        result = _refusal(task, state, request) or next(builds)
        if isinstance(result, Problem):
            result = BuildResult(engine=request.failed(result))
        to_build += result.instead
        if not result.instead:
            state = state.replace(
                engines=[*state.engines, result.engine], artifacts=state.artifacts | result.files
            )
        state = state.warn(*result.warnings)
    return state.replace(to_build=to_build)


def _requests(task: Task, state: FlowState) -> list[EngineRequest]:
    requests = state.to_build or request_engines(task.spec, task.settings.default_runtime)
    return [each.replace(is_default=each.is_default or may_take_fp16(state, each)) for each in requests]


def _worker_for(request: EngineRequest) -> str:
    version = request.version or ("10.4" if request.capability == 70 else None)
    library = f"{RUNTIME_NAMES[request.runtime]} {version or ''}".strip()
    if request.runtime == "tensorrt-rtx":
        return f"a worker with {library}"
    gpu = f"the GPU {request.gpu}" if request.card else f"an sm{request.capability} GPU ({request.gpu})"
    return f"a worker with {gpu} and classic {library}"


def _refusal(task: Task, state: FlowState, request: EngineRequest) -> Problem | None:
    if reason := incompatibility(request.runtime, request.capability, request.version):
        return Problem(code="unsupported_target", message=reason)
    if state.error:
        return Problem(code=state.error.code, message="not built, since the job failed before its builds")
    if all((reasons := ruled_out(task.spec, state, request)).values()):
        message = f"not built: {'; '.join(f'{precision}: {why}' for precision, why in reasons.items())}"
        return Problem(code="quality_gate", message=message)
    return None


def run(task: Task, state: FlowState, order: BuildOrder) -> BuildResult:
    request = order.request
    library = Library(request.runtime, on_message=_Heartbeat(task))
    version_field = "tensorrt" if request.runtime == "tensorrt" else "tensorrt_rtx"
    machine = this_host().replace(**{version_field: library.version})
    options = widened(task.spec.builder, request, machine)
    if instead := card_by_card(options, request, machine):
        task.log(f"{library} makes a plan for one model of GPU, so {listing(request.gpus)} get one each")
        return BuildResult(engine=request.engine(), instead=instead)
    heading = f"building {request.folder} in {request.precision} with {library} on {_host(machine)}"
    task.log(heading)
    print(heading, file=sys.stderr, flush=True)

    site = Site(task, state, request, order.profiles, options, library, machine)
    try:
        library.load_plugins(task.spec.builder.plugins, task.settings.plugin_dir)
    except CalibrantError as error:
        library.log.append(f"[ERROR] {error}")
        result = BuildResult(engine=request.failed(error.problem))
    else:
        result = fastest_engine(site)

    log_path = f"logs/{request.folder}.log"
    log = task.save("build.log", "".join(f"{line}\n" for line in [heading, *library.log]).encode())
    details = result.engine.details | {
        "architecture": machine.architecture,
        "environment": machine.model_dump(exclude_none=True),
        "profiles": order.model_dump()["profiles"],
        "log": log_path,
    }
    engine = result.engine.replace(runtime_version=library.version, os=machine.os, details=details)
    warnings = [*site.warnings, *result.warnings]
    warnings += other_card_warnings(options, request, machine) if engine.path else []
    return BuildResult(engine=engine, files=result.files | {log_path: log}, warnings=warnings)


def _host(machine: Machine) -> str:
    return f"{machine.os} {machine.architecture}, {machine.gpu.name if machine.gpu else 'no GPU'}"


class _Heartbeat:
    """TensorRT logs every kernel that it tries, which shows a long build to be alive."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._last = time.monotonic()

    def __call__(self) -> None:
        if time.monotonic() - self._last > 1:
            self._last = time.monotonic()
            self._task.progress(0.5)
