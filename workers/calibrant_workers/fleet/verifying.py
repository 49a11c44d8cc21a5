"""What an idle worker's child does for engines that were published without having run."""

import random
from collections.abc import Callable

from calibrant.artifacts.out_folder import checked
from calibrant.hardware.machine import Machine
from calibrant.hardware.targets import Runtime
from calibrant.runtime.device import Device
from calibrant.store import Store
from calibrant.store.published import artifact_key, read_manifest
from calibrant.store.verifications import record_verification, unverified_folder
from calibrant.system.settings import Settings
from calibrant_workers.engines.inspection import execution_obstacle
from calibrant_workers.engines.library import Library
from calibrant_workers.engines.proof import Proof
from calibrant_workers.fleet.protocol import Verifying


def find_unverified(machine: Machine, store: Store) -> str | None:
    """The note of a job that has such an engine for this machine."""
    keys = [info.key for folder in _folders(machine) for info in store.list(folder)]
    return random.choice(keys[-8:]) if keys else None  # Among the newest, so that two workers seldom meet.


def verify_job(order: Verifying, settings: Settings, store: Store, alive: Callable[[], None]) -> None:
    note = order.note
    assert note is not None
    folder, _, job = note.rpartition("/")
    # The note counts the attempts, since an engine may bring this process down each time.
    attempts = store.read(note) + b"."
    if len(attempts) <= settings.max_attempts and (manifest := read_manifest(store, job)):
        store.write(note, attempts)
        library, device = Library(_folders(order.machine)[f"{folder}/"], alive), Device()

        def read(path: str) -> bytes:
            return b"".join(checked(store.stream(artifact_key(job, path)), manifest.file(path)))

        for engine in manifest.engines:
            own = unverified_folder(engine.runtime, engine.runtime_version, engine.target)
            if engine.path and not engine.executed and note.startswith(own):
                proof = Proof(manifest, engine, read, library, device, settings.plugin_dir)
                # In case only the FP16 engine was to blame, a later attempt does without it.
                result = proof.run(read(engine.path), against_fp16=len(attempts) == 1)
                record_verification(store, manifest.name, result, f"worker {order.worker}")
    store.delete(note)


def _folders(machine: Machine) -> dict[str, Runtime]:
    assert machine.gpu is not None
    capability = machine.gpu.capability
    versions: dict[Runtime, str | None] = {
        "tensorrt": None if machine.refusal else machine.tensorrt,
        "tensorrt-rtx": machine.tensorrt_rtx,
    }
    return {
        unverified_folder(runtime, version, f"sm{capability}"): runtime
        for runtime, version in versions.items()
        if version and not execution_obstacle(runtime, capability, machine.gpu)
    }
