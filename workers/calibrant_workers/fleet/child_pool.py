"""When a worker keeps its child, with its warm sessions, and when it starts a new one."""

import shutil
from contextlib import suppress
from pathlib import Path

from calibrant.hardware.targets import BUILD_QUEUE, is_classic_queue
from calibrant.jobs.steps import Step
from calibrant.system.settings import MIB, Settings
from calibrant_workers.fleet.child import Child
from calibrant_workers.fleet.protocol import Request

# Above this a child has grown. CUDA's libraries alone take gigabytes, and seconds to load again.
_ROOMY = {"cpu": 512 * MIB, "cuda": 6144 * MIB}


def is_build(step: Step) -> bool:
    return step.queue.startswith(f"{BUILD_QUEUE}.")


class ChildPool:
    """Holds one child at a time."""

    def __init__(self, settings: Settings, folder: Path) -> None:
        self.device = "cpu"
        self._settings = settings
        self._temporary = folder / "tmp"
        self._child: Child | None = None
        self._last: Step | None = None
        self._memory_after_first: int | None = None  # Of the present run of like tasks.

    def warm(self, *stages: str) -> Child:
        """Return the child, starting one that imports `stages` if there is none."""
        if self._child is None or not self._child.alive:
            self.retire()
            with suppress(OSError):  # On a full disk, the task is the one to say so.
                self._temporary.mkdir(exist_ok=True)
            self._child = Child(self._settings, self._temporary, stages)
        return self._child

    def settle_device(self, device: str) -> None:
        """Hold every child to the device that was found to work, so that none falls back unnoticed."""
        self.device = device
        self._settings = self._settings.replace(device=device)
        if device == "cpu":
            self.retire()  # This one may still believe in the GPU.

    def child_for(self, step: Step) -> Child:
        if self._child and not self._suits(self._child, step):
            self.retire()
        child = self.warm()
        if self._last is None or self._last.stage != step.stage:
            self._memory_after_first = None
        self._last = step
        return child

    def rest(self) -> None:
        """Give back the memory and the GPU that an idle child holds."""
        if (
            self._child
            and self._last
            and (is_build(self._last) or self._child.measure_memory() > _ROOMY["cpu"])
        ):
            self.retire()

    def retire(self) -> None:
        if self._child:
            self._child.kill()
            shutil.rmtree(self._temporary, ignore_errors=True)
        self._child = self._last = None

    def _suits(self, child: Child, step: Step) -> bool:
        last, memory, roomy = self._last, child.measure_memory(), _ROOMY[self.device]
        # The two TensorRT runtimes cannot share a process, and a classic build wants the GPU to itself.
        if is_classic_queue(step.queue) or (last and is_classic_queue(last.queue)):
            return False
        if last is None:
            return True
        if last.stage != step.stage or is_build(step):
            return memory < roomy or (self._tidy(child) and child.measure_memory() < roomy)
        # Like tasks share a warm session however large it is, unless something leaks.
        self._memory_after_first = self._memory_after_first or memory
        return memory < max(roomy, 1.25 * self._memory_after_first)

    def _tidy(self, child: Child) -> bool:
        # The next task's lease is already running, so there is little time to wait.
        answer = child.ask(Request(subject="tidy"), self._settings.lease_seconds / 4)
        return answer is not None and answer.problem is None
