"""From a job's targets to the distinct engines that they ask for."""

from itertools import chain, count
from pathlib import PurePosixPath

from calibrant.hardware.gpu_names import parse_gpu
from calibrant.hardware.targets import Precision, Runtime, WantedPrecision, candidates
from calibrant.manifest import Engine
from calibrant.record import Problem, Record
from calibrant.spec.job import JobSpec


class EngineRequest(Record):
    gpu: str  # As the user wrote it.
    also_for: list[str] = []  # Other targets, whose GPUs load the same engine.
    card: str | None = None  # Only a worker with this model of GPU builds it.
    precision: WantedPrecision
    is_default: bool = False  # No precision was given, so INT8 may give way to FP16.
    runtime: Runtime
    version: str | None = None
    folder: str = ""

    @property
    def capability(self) -> int:
        return parse_gpu(self.gpu)

    @property
    def gpus(self) -> list[str]:
        return [self.gpu, *self.also_for]

    @property
    def candidates(self) -> list[Precision]:
        return candidates(None if self.is_default else self.precision, self.capability)

    def failed(self, error: Problem) -> Engine:
        return self.engine().replace(state="failed", path=None, error=error)

    def engine(self) -> Engine:
        return Engine(
            target=f"sm{self.capability}",
            gpu=self.gpu,
            state="succeeded",
            path=f"engines/{self.folder}/model.plan",
            precision="fp16" if self.precision == "auto" else self.precision,  # Only if it failed.
            runtime=self.runtime,
            details={"also_for": self.also_for} if self.also_for else {},
        )


def request_engines(spec: JobSpec, default_runtime: Runtime) -> list[EngineRequest]:
    """The first engine for a GPU gets the folder `sm86`; a later one adds whatever sets it apart."""
    requests: dict[tuple[int, str, str, str], EngineRequest] = {}
    kept = {PurePosixPath(path).parent.name for path in spec.keep_engines or ()}
    for target in spec.targets:
        named = target.precision or spec.precision
        precision = named or "int8"
        runtime = target.runtime or spec.runtime or default_runtime
        key = (target.capability, precision, runtime, target.version or "unpinned")
        first = next((other for other in requests if other[0] == target.capability), key)
        apart = [str(ours) for ours, theirs in zip(key, first, strict=True) if ours != theirs]
        folder = "-".join([f"sm{target.capability}", *apart])
        taken = {*kept, *(each.folder for each in requests.values())}
        pinned = f"{folder}-{target.version}" if target.version not in (None, *apart) else folder
        names = chain([folder, pinned], (f"{pinned}-{number}" for number in count(2)))
        folder = next(each for each in names if each not in taken)
        request = requests.setdefault(
            key,
            EngineRequest(
                gpu=target.gpu,
                precision=precision,
                is_default=True,
                runtime=runtime,
                version=target.version,
                folder=folder,
            ),
        )
        others = list(dict.fromkeys([*request.gpus, target.gpu]))[1:]
        requests[key] = request.replace(also_for=others, is_default=request.is_default and not named)
    return list(requests.values())
