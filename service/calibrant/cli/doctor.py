"""`calibrant doctor`: check what a job depends on, and say what to mend."""

import argparse
import contextlib
import json
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal

from calibrant.cli.terminal import plain, print_json, say
from calibrant.client import Client
from calibrant.embedded.places import attach
from calibrant.embedded.redis_server import RedisServer
from calibrant.embedded.stack import this_machine
from calibrant.errors import CalibrantError
from calibrant.hardware.machine import Machine
from calibrant.hardware.packages import ONE_ONNX_RUNTIME, onnx_runtimes
from calibrant.hardware.targets import Runtime
from calibrant.jobs.database import Database
from calibrant.record import Problem, Record
from calibrant.store import open_store
from calibrant.system.settings import Settings
from calibrant.system.tether import tethered

_PATIENCE_SECONDS = 600


class Finding(Record):
    check: str
    state: Literal["ok", "failed"]
    message: str
    code: str | None = None


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It checks the server too when CALIBRANT_URL is set."


def run(args: argparse.Namespace) -> int:
    findings = []
    for name, check in _checks(attach(Settings.load())):
        findings.append(finding := _try(name, check))
        if not args.json:
            state, code = ("FAILED", f" [{finding.code}]") if finding.code else ("ok", "")
            print(f"{state:<8}{name:<14}{plain(finding.message)}{code}", flush=True)
    healthy = all(finding.state == "ok" for finding in findings)
    if args.json:
        print_json({"ok": healthy, "checks": findings})
    if not healthy:
        say(f"error: these checks failed: {', '.join(each.check for each in findings if each.state != 'ok')}")
    return 0 if healthy else 1


def _checks(settings: Settings) -> Iterator[tuple[str, Callable[[], str]]]:
    yield "redis", partial(_check_redis, settings)
    yield "store", partial(_check_store, settings)
    if "url" in settings.model_fields_set:
        yield "server", _check_server
    machines: list[Machine] = []
    yield "gpu", partial(_check_gpu, machines)
    yield "calibration", _check_calibration
    for machine in machines:
        if machine.tensorrt and not machine.refusal:
            yield "tensorrt", partial(_check_builder, "tensorrt")
        if machine.tensorrt_rtx:
            yield "tensorrt-rtx", partial(_check_builder, "tensorrt-rtx")
        if not (machine.queues or machine.refusal):
            yield "builder", _refuse_without_builder


def _try(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(check=name, state="ok", message=check())
    except CalibrantError as error:
        return Finding(check=name, state="failed", message=error.message, code=error.code)
    except OSError as error:
        return Finding(check=name, state="failed", message=str(error), code="system_error")


def _check_redis(settings: Settings) -> str:
    if settings.redis_url:
        return _inspect_redis(settings)
    with tempfile.TemporaryDirectory() as folder:
        server = RedisServer(Path(folder))
        try:
            server.start()
            return f"embedded {_inspect_redis(settings.replace(redis_url=server.url, redis_password=None))}"
        finally:
            server.stop(keep_data=False)


def _inspect_redis(settings: Settings) -> str:
    with contextlib.closing(Database(settings)) as database, database.connection() as client:
        client.eval("return 1", 0)
        info = client.info()
    name = (
        f"Valkey {info['valkey_version']}" if "valkey_version" in info else f"Redis {info['redis_version']}"
    )
    if info.get("cluster_enabled"):
        raise CalibrantError("invalid_setting", f"{name} is in cluster mode; use a single server")
    if info.get("maxmemory") and info["maxmemory_policy"].startswith("allkeys"):
        raise CalibrantError("invalid_setting", f"{name} may evict jobs; set maxmemory-policy to noeviction")
    forgetful = "" if info.get("aof_enabled") else ", but without appendonly a crash can lose jobs"
    return f"{name} answers and runs scripts{forgetful}"


def _check_store(settings: Settings) -> str:
    store = open_store(str(settings.store_url))
    store.check()
    key = f"work/doctor-{secrets.token_hex(8)}/check"
    store.create(key, b"first")
    try:
        if store.create(key, b"second") or store.read(key) != b"first":
            raise CalibrantError(
                "invalid_setting",
                f"{settings.store_url} ignores If-None-Match, which keeps a job from being published twice; "
                "upgrade the S3 server",
            )
    finally:
        store.delete(key)
    return f"{settings.store_url} can be written, read and deleted from"


def _check_server() -> str:
    with Client(timeout=10, outage_seconds=0) as client:
        fleet = client.fleet()
    waiting = [queue.name for queue in fleet.queues if queue.queued and not queue.workers]
    unserved = f"; tasks wait with no worker on {', '.join(waiting)}" if waiting else ""
    unfit = "".join(
        f"; {each.id} takes no work: {each.problem.message}" for each in fleet.workers if each.problem
    )
    return f"it accepts our requests and has {len(fleet.workers)} worker(s){unserved}{unfit}"


def _check_gpu(machines: list[Machine]) -> str:
    machines.append(machine := this_machine())
    machine.check()
    if not machine.gpu:
        return "none; this machine calibrates on its CPU and can build only with TensorRT-RTX"
    return f"{machine.describe()}; {machine.gpu.memory_mib} MiB, driver for CUDA {machine.gpu.cuda_version}"


def _check_calibration() -> str:
    if len(installed := onnx_runtimes()) > 1:
        message = (
            f"{' and '.join(installed)} are both installed, and overwrite each other; {ONE_ONNX_RUNTIME}"
        )
        raise CalibrantError("unusable_worker", message)
    found = _ask("calibrant_workers.inference.check")
    return f"on the GPU, {found['name']}" if found["device"] == "cuda" else f"on the CPU: {found['reason']}"


def _check_builder(runtime: Runtime) -> str:
    return str(_ask("calibrant_workers.engines.self_test", runtime)["found"])


def _refuse_without_builder() -> str:
    raise CalibrantError(
        "missing_dependency",
        "this machine can build no engine; install calibrant[cpu] for TensorRT-RTX, "
        "or in its place calibrant[gpu,tensorrt] where there is a GPU",
    )


def _ask(module: str, *arguments: str) -> dict[str, Any]:
    """Native code may abort or hang, so it runs in a process of its own."""
    command = tethered([sys.executable, "-m", module, *arguments])
    try:
        child = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_PATIENCE_SECONDS
        )
        answer: dict[str, Any] = json.loads(child.stdout.splitlines()[-1])
    except subprocess.TimeoutExpired:
        raise CalibrantError("unusable_worker", f"no result after {_PATIENCE_SECONDS} s") from None
    except (IndexError, ValueError):
        last_words = child.stderr.strip().rpartition("\n")[2]
        if last_words.startswith("ModuleNotFoundError"):
            message = f"{last_words}; a worker needs calibrant[cpu] or calibrant[gpu]"
            raise CalibrantError("missing_dependency", message) from None
        raise CalibrantError(
            "unusable_worker", f"it ended with status {child.returncode}: {last_words}"
        ) from None
    if "error" in answer:
        problem = Problem.model_validate(answer["error"])
        raise CalibrantError(problem.code, problem.message)
    return answer
