"""Whether this machine can run an engine, and the kernels that a loaded one is made of."""

import importlib.util
from collections import Counter
from collections.abc import Mapping

from calibrant.hardware.machine import Gpu
from calibrant.hardware.targets import RUNTIME_NAMES, Runtime, old_driver
from calibrant.runtime.runner import EngineRunner, LoadedPlan
from calibrant_workers.engines.kernels import Kernel, from_inspector
from calibrant_workers.engines.library import Library
from calibrant_workers.engines.probe import built_for_cuda


def execution_obstacle(runtime: Runtime, capability: int, gpu: Gpu | None) -> str | None:
    """Say why an engine cannot be run on this machine."""
    if not gpu or gpu.capability != capability:
        return f"the machine has no sm{capability} GPU"
    if importlib.util.find_spec("pycuda") is None:
        return "pycuda, which comes with calibrant[gpu], is not installed"
    # TensorRT-RTX builds with any driver, or none.
    return old_driver(RUNTIME_NAMES[runtime], built_for_cuda(runtime), gpu.cuda_version)


def inspect_engine(
    library: Library, plan: memoryview, shapes: Mapping[str, list[int]]
) -> list[Kernel] | None:
    """Its kernels at these shapes of the first profile. This needs the engine's GPU, but runs nothing."""
    loaded = LoadedPlan(library, plan)
    for name, shape in shapes.items():
        loaded.context.set_input_shape(name, shape)
    loaded.context.infer_shapes()  # Until then, the inspector knows no sizes.
    return from_inspector(loaded.layers())


def layer_precisions(runner: EngineRunner) -> dict[str, int]:
    """Count the kernels of the last `run` by the narrowest type that each reads."""
    return dict(Counter(map(_precision, from_inspector(runner.loaded.layers()) or ())))


def _precision(kernel: Kernel) -> str:
    read = {tensor.dtype for tensor in kernel.inputs or kernel.outputs}
    known = (each for each in ("int8", "fp8", "fp16", "bf16", "fp32") if each in read)
    return "unknown" if kernel.kind == "opaque" else next(known, "other")
