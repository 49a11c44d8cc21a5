"""An engine that is called like a function."""

import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from calibrant.errors import CalibrantError
from calibrant.hardware.targets import Precision, Runtime
from calibrant.runtime.arrays import mismatch
from calibrant.runtime.device import Device, DeviceMemory
from calibrant.runtime.library import RuntimeLibrary
from calibrant.runtime.plans import open_plan, runtime_for

if TYPE_CHECKING:
    from calibrant.catalog import ChosenEngine
    from calibrant.client import Client


class Engine:
    """A TensorRT engine on one GPU. Make it with `load`. Threads may share it, and then take turns.

    `inputs` and `outputs` have each tensor's `dtype` and `shape`, and `profiles` the `min`, `opt` and `max`
    of each input. `published` describes an engine that came from a server.
    """

    def __init__(
        self, plan: bytes, library: RuntimeLibrary, device: Device, published: "ChosenEngine | None" = None
    ) -> None:
        self.published = published
        self._device, self._turn = device, threading.Lock()
        with device, ExitStack() as stack:
            stack.callback((memory := DeviceMemory(device)).free)
            self._runner = runner = stack.enter_context(open_plan(library, plan, memory))
            self._release = weakref.finalize(self, _release, device, stack.pop_all())
        self.inputs, self.outputs, self.profiles = runner.inputs, runner.outputs, runner.profiles

    @classmethod
    def load(
        cls,
        source: str | os.PathLike[str],
        *,
        part: str | None = None,
        device: int = 0,
        runtime: Runtime | None = None,
        precision: Precision | None = None,
        plugins: Iterable[str | os.PathLike[str]] = (),
        client: "Client | None" = None,
    ) -> Self:
        """Load a file, or fetch the engine of `NAME@ALIAS` that fits this GPU and the installed runtime."""
        gpu, published = Device(device), None
        if _is_file(source):
            plan = Path(source).read_bytes()
            library = RuntimeLibrary(runtime or runtime_for(plan))
        else:
            from calibrant.client import Client  # A file needs no HTTP.
            from calibrant.runtime.published import find_published

            with ExitStack() as stack:
                client = client or stack.enter_context(Client())
                library, published = find_published(client, str(source), gpu, runtime, precision, part)
                plan = client.job(published.job).read(published.path, published)
        library.register_plugins(map(Path, plugins))
        return cls(plan, library, gpu, published)

    def __call__(self, /, *arrays: Any, **named: Any) -> dict[str, Any]:
        """Take the inputs in their order, by name, or as one mapping. Return when the outputs are ready.

        For torch or CuPy arrays on the GPU, the outputs are that library's. Otherwise they are NumPy's.
        """
        if len(arrays) == 1 and isinstance(arrays[0], Mapping):
            given = [*arrays[0].items(), *named.items()]
        else:
            names = [*self.inputs, *["one more"] * len(arrays)]
            given = [*zip(names, arrays, strict=False), *named.items()]
        if len(feeds := dict(given)) != len(given) or feeds.keys() != self.inputs.keys():
            listed = ", ".join(str(name) for name, _ in given) or "nothing"
            raise mismatch(f"the engine was given {listed}, but takes {', '.join(self.inputs)}")
        with self._turn, self._device:
            if not self._release.alive:
                raise CalibrantError("engine_failed", "the engine has been closed; load it again")
            return self._runner.run(feeds)

    def close(self) -> None:
        """Give the GPU's memory back now, rather than when the engine is no longer referred to."""
        with self._turn:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _is_file(source: str | os.PathLike[str]) -> bool:
    if not isinstance(source, str) or os.sep in source or source.endswith((".plan", ".engine", ".trt")):
        return True
    return Path(source).is_file()


def _release(device: Device, stack: ExitStack) -> None:
    with device:
        stack.close()
