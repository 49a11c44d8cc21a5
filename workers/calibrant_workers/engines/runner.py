"""Loading a serialized engine and running it on arrays."""

import importlib.util
import math
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from calibrant.errors import CalibrantError
from calibrant.hardware.machine import Gpu
from calibrant.hardware.targets import RUNTIME_NAMES, Runtime, old_driver
from calibrant_workers.engines.device_memory import DeviceMemory
from calibrant_workers.engines.kernels import Kernel, from_inspector
from calibrant_workers.engines.library import Library, name_in_model
from calibrant_workers.engines.probe import built_for_cuda

Arrays = Mapping[str, NDArray[Any]]

_DTYPES: dict[str, type[np.generic]] = {
    "FLOAT": np.float32,
    "HALF": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "FP8": ml_dtypes.float8_e4m3fn,
    "INT8": np.int8,
    "UINT8": np.uint8,
    "INT32": np.int32,
    "INT64": np.int64,
    "BOOL": np.bool_,
}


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
    loaded = _Loaded(library, plan)
    for name, shape in shapes.items():
        loaded.context.set_input_shape(name, shape)
    loaded.context.infer_shapes()  # Until then, the inspector knows no sizes.
    return loaded.kernels()


class _Loaded:
    def __init__(self, library: Library, plan: memoryview) -> None:
        self._trt = trt = library.trt
        self._runtime = trt.Runtime(library.logger)
        self.engine = engine = self._runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise library.failure("engine_failed", "cannot load the engine that it built")
        if library.runtime == "tensorrt-rtx":
            # By default it runs slower fallback kernels while it compiles those for a new shape.
            config, strategy = engine.create_runtime_config(), trt.DynamicShapesKernelSpecializationStrategy
            config.dynamic_shapes_kernel_specialization_strategy = strategy.EAGER
            self._config, self.context = config, engine.create_execution_context(config)
        else:
            self.context = engine.create_execution_context()
        if self.context is None:
            raise library.failure("engine_failed", "cannot prepare the engine to run")

    def kernels(self) -> list[Kernel] | None:
        inspector = self.engine.create_engine_inspector()
        inspector.execution_context = self.context  # Without it, dynamic shapes have no sizes or formats.
        return from_inspector(inspector.get_engine_information(self._trt.LayerInformationFormat.JSON) or "")

    def __del__(self) -> None:
        # Each has to go before what it was made from.
        self.context = self._config = None
        self.engine = None


class EngineRunner:
    def __init__(self, library: Library, plan: memoryview, memory: DeviceMemory) -> None:
        trt = library.trt
        self._library, self._memory = library, memory
        self._loaded = _Loaded(library, plan)
        self._engine, self._context = self._loaded.engine, self._loaded.context
        names = [self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)]
        self._inputs = [
            name for name in names if self._engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
        ]
        self._outputs = [name for name in names if name not in self._inputs]
        self._dtypes = {name: self._dtype(name) for name in names}
        self._on_host = {n for n in names if self._engine.get_tensor_location(n) == trt.TensorLocation.HOST}
        self._host_arrays: dict[str, NDArray[Any]] = {}  # TensorRT holds only their addresses.
        self._allocator = _new_allocator(trt, memory)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # They must go while the CUDA context and their buffers still exist.
        del self._context, self._engine, self._loaded

    def use_profile(self, index: int) -> None:
        with suppress(RuntimeError):
            if self._context.set_optimization_profile_async(index, self._memory.stream):
                return
        raise self._library.failure("engine_failed", f"cannot select profile {index}")

    def run(self, feeds: Arrays) -> dict[str, NDArray[Any]]:
        for name in self._inputs:
            self._bind_input(
                name, np.asarray(feeds[name_in_model(name, feeds)], self._dtypes[name], order="C")
            )
        shapes = {name: self._bind_output(name) for name in self._outputs}
        self._launch()
        self._memory.synchronize()
        return {name: self._read(name, shape) for name, shape in shapes.items()}

    def latency_ms(self, runs: int = 20) -> float:
        """Time the inputs of the last `run` again, without their copies."""
        return self._memory.time(self._launch, runs)

    def layer_precisions(self) -> dict[str, int]:
        """Count the kernels of the last `run` by the narrowest type that each reads."""
        return dict(Counter(map(_precision, self._loaded.kernels() or ())))

    def _dtype(self, name: str) -> np.dtype[Any]:
        kind = self._engine.get_tensor_dtype(name).name
        if kind not in _DTYPES:
            raise CalibrantError(
                "engine_failed",
                f'"{name}" has the type {kind}, which cannot be fed; set builder.execute: false',
            )
        return np.dtype(_DTYPES[kind])

    def _bind_input(self, name: str, array: NDArray[Any]) -> None:
        if not self._context.set_input_shape(name, array.shape):
            raise self._library.failure("engine_failed", f'refused input "{name}" as {list(array.shape)}')
        if name in self._on_host:
            self._host_arrays[name] = array
        self._bind(name, array.ctypes.data if name in self._on_host else self._memory.upload(name, array))

    def _bind_output(self, name: str) -> tuple[int, ...]:
        shape, dtype = tuple(self._context.get_tensor_shape(name)), self._dtypes[name]
        if -1 in shape:  # It depends on the data, as after NonZero or NMS.
            if not self._context.set_output_allocator(name, self._allocator):
                raise self._library.failure("engine_failed", f'refused to allocate output "{name}"')
        elif name in self._on_host:
            self._host_arrays[name] = np.empty(shape, dtype)
            self._bind(name, self._host_arrays[name].ctypes.data)
        else:
            self._bind(name, self._memory.reserve(name, math.prod(shape) * dtype.itemsize))
        return shape

    def _read(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        if -1 in shape:
            shape = self._allocator.shapes[name]
        elif name in self._on_host:
            return self._host_arrays[name]
        return self._memory.download(name, shape, self._dtypes[name])

    def _bind(self, name: str, address: int) -> None:
        if not self._context.set_tensor_address(name, address):
            raise self._library.failure("engine_failed", f'refused the buffer for "{name}"')

    def _launch(self) -> None:
        if not self._context.execute_async_v3(self._memory.stream):
            raise self._library.failure("engine_failed", "could not run the engine")


def _new_allocator(trt: Any, memory: DeviceMemory) -> Any:
    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.shapes: dict[str, tuple[int, ...]] = {}

        def reallocate_output(self, name: str, old: int, size: int, alignment: int, stream: int = 0) -> int:
            return memory.reserve(name, size)

        reallocate_output_async = reallocate_output  # Its name from TensorRT 10.

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shapes[name] = tuple(shape)

    return Allocator()


def _precision(kernel: Kernel) -> str:
    read = {tensor.dtype for tensor in kernel.inputs or kernel.outputs}
    known = (each for each in ("int8", "fp8", "fp16", "bf16", "fp32") if each in read)
    return "unknown" if kernel.kind == "opaque" else next(known, "other")
