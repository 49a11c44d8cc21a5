"""Kernel timings that classic builds share through the store, by GPU model and TensorRT version."""

import hashlib
import re

from calibrant.errors import CalibrantError
from calibrant.hardware.machine import Machine
from calibrant.store.base import Store

_HEADER = b"calibrant timing cache 1\n"
_LARGEST = 256 << 20


def cache_key(machine: Machine, hardware_compatibility: str | None, scope: str) -> str:
    """By the GPU's name, since TensorRT refuses timings from another card of the same capability."""
    gpu = machine.gpu.name if machine.gpu else "none"
    kind = f"{machine.tensorrt} {machine.os} {machine.architecture} {hardware_compatibility or ''}"
    parts = [gpu, f"{kind} {scope}"]
    return "/".join(["timing-caches", *(re.sub(r"[^\w.]+", "-", part.lower()).strip("-.") for part in parts)])


def load_timings(store: Store, key: str) -> bytes:
    """Return the stored timings, or none yet. Damage is caught here, since it can crash TensorRT."""
    if store.stat(key) is None:
        return b""
    content = store.read(key)
    timings = content[len(_HEADER) + hashlib.sha256().digest_size :]
    if content != _sealed(timings):
        raise CalibrantError("timing_cache_refused", f"{key} in the store is damaged")
    return timings


def save_timings(store: Store, key: str, timings: bytes) -> None:
    """Any build's cache is valid alone, so the last writer may win. One grown too large starts again."""
    store.write(key, _sealed(timings if len(timings) <= _LARGEST else b""))


def _sealed(timings: bytes) -> bytes:
    return _HEADER + hashlib.sha256(timings).digest() + timings
