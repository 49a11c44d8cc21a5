"""How many of a job's targets this machine can build at once."""

from importlib import import_module

from calibrant.spec import JobSpec
from calibrant.spec.engines import request_engines
from calibrant.system.settings import MIB, Settings

_BUILDER_BYTES = 1024 * MIB
_MODEL_COPIES = 8


def builds_at_once(spec: JobSpec, settings: Settings, model_bytes: int) -> int:
    """TensorRT-RTX builds on one core. Classic TensorRT times its kernels, so it has the GPU to itself."""
    requests = request_engines(spec, settings.default_runtime)
    if any(each.runtime == "tensorrt" for each in requests):
        return 1
    resources = import_module("calibrant_workers.resources")
    fitting: int = resources.memory_limit(settings) // (_BUILDER_BYTES + _MODEL_COPIES * model_bytes)
    cores: int = resources.thread_count(settings)
    return max(min(len(requests), cores, fitting), 1)
