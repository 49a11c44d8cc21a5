"""Loading a serialized engine and running it on arrays."""

import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from calibrant.errors import CalibrantError
from calibrant.runtime.arrays import Arrays, DType, Shape, arrays_like, mismatch, on_host
from calibrant.runtime.device import DeviceMemory
from calibrant.runtime.library import RuntimeLibrary, name_in_model
from calibrant.runtime.profiles import Bounds, choose_profile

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
_ROUNDS = 5


class UnloadableError(CalibrantError):
    """TensorRT refused the plan itself."""


class Tensor(NamedTuple):
    name: str  # In the engine.
    dtype: DType
    shape: Shape  # With -1 for a size that varies.
    on_host: bool  # As one that shapes are computed from is.


class LoadedPlan:
    def __init__(self, library: RuntimeLibrary, plan: bytes | memoryview) -> None:
        self._trt = trt = library.trt
        self._runtime = trt.Runtime(library.logger)
        self.engine = engine = self._runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise UnloadableError(*library.failure("engine_failed", "cannot load the engine").args)
        if library.runtime == "tensorrt-rtx":
            # By default it runs slower fallback kernels while it compiles those for a new shape.
            config, strategy = engine.create_runtime_config(), trt.DynamicShapesKernelSpecializationStrategy
            config.dynamic_shapes_kernel_specialization_strategy = strategy.EAGER
            self._config, self.context = config, engine.create_execution_context(config)
        else:
            self.context = engine.create_execution_context()
        if self.context is None:
            raise library.failure("engine_failed", "cannot prepare the engine to run")

    def layers(self) -> str:
        """The inspector's account, as JSON."""
        inspector = self.engine.create_engine_inspector()
        inspector.execution_context = self.context  # Without it, dynamic shapes have no sizes or formats.
        return inspector.get_engine_information(self._trt.LayerInformationFormat.JSON) or ""

    def __del__(self) -> None:
        # Each has to go before what it was made from.
        self.context = self._config = None
        self.engine = None


class EngineRunner:
    """For use while the memory's device is entered."""

    def __init__(self, library: RuntimeLibrary, plan: bytes | memoryview, memory: DeviceMemory) -> None:
        self._library, self._memory = library, memory
        self.loaded = LoadedPlan(library, plan)
        self._engine, self._context = self.loaded.engine, self.loaded.context
        names = [self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)]
        taken = [n for n in names if self._engine.get_tensor_mode(n) == library.trt.TensorIOMode.INPUT]
        self.outputs = {name: self._tensor(name) for name in names if name not in taken}
        self.inputs = {name_in_model(name, self.outputs): self._tensor(name) for name in taken}
        self.profiles = [
            {name: bounds for name, each in self.inputs.items() if (bounds := self._bounds(each, index))}
            for index in range(max(self._engine.num_optimization_profiles, 1))
        ]
        self._allowed = dict(enumerate(self.profiles))
        self._profile = 0
        self._given: dict[str, Shape] | None = None  # What the context is set for.
        self._expected: dict[str, Shape | None] = {}  # The outputs' shapes then; None if the data decides.
        self._host_arrays: dict[str, NDArray[Any]] = {}  # TensorRT holds only their addresses.
        self._allocator = _new_allocator(library.trt, memory)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # They must go while the CUDA context and their buffers still exist.
        del self._context, self._engine, self.loaded

    def use_profile(self, index: int) -> None:
        """From now on, and not the one that suits each run best."""
        self._allowed, self._given = {index: self.profiles[index]}, None

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        arrays = arrays_like(feeds.values(), self._memory)
        given, addresses = {}, {}
        for name, tensor in self.inputs.items():
            given[name], addresses[tensor.name] = self._put(arrays, tensor, feeds[name])
        if given != self._given:
            self._reshape(given, addresses)
        for name, tensor in self.outputs.items():
            if (shape := self._expected[name]) is not None:
                addresses[name] = self._make(arrays, tensor, shape)
        self._bind(addresses)
        arrays.wait()
        self._launch()
        self._memory.synchronize()
        return {name: self._take(arrays, tensor) for name, tensor in self.outputs.items()}

    def latency_ms(self, runs: int = 20) -> float:
        """Time the NumPy inputs of the last `run` again, without their copies."""
        return self._memory.time(self._launch, runs)

    def _tensor(self, name: str) -> Tensor:
        kind = self._engine.get_tensor_dtype(name).name
        if kind not in _DTYPES:
            raise CalibrantError(
                "engine_failed",
                f'"{name}" has the type {kind}, which cannot be fed; set builder.execute: false',
            )
        is_on_host = self._engine.get_tensor_location(name) == self._library.trt.TensorLocation.HOST
        return Tensor(name, np.dtype(_DTYPES[kind]), tuple(self._engine.get_tensor_shape(name)), is_on_host)

    def _bounds(self, tensor: Tensor, index: int) -> Bounds | None:
        """None where only TensorRT can check them, since its bindings give no values, or not all."""
        if not tensor.on_host:
            ends = self._engine.get_tensor_profile_shape(tensor.name, index) if -1 in tensor.shape else None
            return Bounds(*map(tuple, ends or [tensor.shape] * 3))
        if self._library.is_weakly_typed:
            return None
        ends = self._engine.get_tensor_profile_values(index, tensor.name)
        return Bounds(*map(tuple, ends)) if ends and (len(ends[0]),) == tensor.shape else None

    def _put(self, arrays: Arrays, tensor: Tensor, given: Any) -> tuple[Shape, int]:
        if not tensor.on_host:
            return arrays.put(tensor.name, given, tensor.dtype)
        values = given.tolist() if hasattr(given, "tolist") else given  # It may be on the GPU.
        array = self._host_arrays[tensor.name] = on_host(tensor.name, values, tensor.dtype)
        return tuple(array.ravel().tolist()), array.ctypes.data

    def _reshape(self, given: dict[str, Shape], addresses: Mapping[str, int]) -> None:
        """Most of the calls to TensorRT are here, and a run like the last makes none of them."""
        self._given = None
        if (index := choose_profile(self._allowed, given)) != self._profile:
            self._select(index)
        self._bind(addresses)
        shapes = {
            each.name: self._host_arrays[each.name].shape if each.on_host else given[name]
            for name, each in self.inputs.items()
        }
        if not (all(self._context.set_input_shape(*each) for each in shapes.items()) and self._is_coherent()):
            listed = " with ".join(f'"{name}" as {list(shape)}' for name, shape in given.items())
            raise mismatch(self._library.failure("input_mismatch", f"refused {listed}").message)
        for name in self.outputs:
            # After a run, TensorRT may give such an output's last shape as though it were known.
            if self._expected.get(name, ()) is not None:
                self._expected[name] = self._output_shape(name)
        self._given = given

    def _select(self, index: int) -> None:
        with suppress(RuntimeError):
            if self._context.set_optimization_profile_async(index, self._memory.stream):
                self._profile = index
                return
        raise self._library.failure("engine_failed", f"cannot select profile {index}")

    def _is_coherent(self) -> bool:
        """Each input may be within its bounds, and yet two differ in their batch."""
        try:
            self._context.infer_shapes()
        except RuntimeError:
            return False
        return True

    def _output_shape(self, name: str) -> Shape | None:
        if -1 not in (shape := tuple(self._context.get_tensor_shape(name))):
            return shape
        if not self._context.set_output_allocator(name, self._allocator):  # As after NonZero or NMS.
            raise self._library.failure("engine_failed", f'refused to allocate output "{name}"')
        return None

    def _make(self, arrays: Arrays, tensor: Tensor, shape: Shape) -> int:
        if not tensor.on_host:
            return arrays.make(tensor.name, shape, tensor.dtype)
        array = self._host_arrays[tensor.name] = np.empty(shape, tensor.dtype)
        return array.ctypes.data

    def _take(self, arrays: Arrays, tensor: Tensor) -> Any:
        if (shape := self._expected[tensor.name]) is None:
            shape = self._allocator.shapes[tensor.name]
        elif tensor.on_host:
            return self._host_arrays[tensor.name]
        return arrays.take(tensor.name, shape, tensor.dtype)

    def _bind(self, addresses: Mapping[str, int]) -> None:
        for name, address in addresses.items():
            if not self._context.set_tensor_address(name, address):
                raise self._library.failure("engine_failed", f'refused the buffer for "{name}"')

    def _launch(self) -> None:
        if not self._context.execute_async_v3(self._memory.stream):
            raise self._library.failure("engine_failed", "could not run the engine")


def latencies_in_turn(runners: Sequence[EngineRunner]) -> list[float]:
    """Taking turns evens out the GPU's clock."""
    rounds = [[runner.latency_ms() for runner in runners] for _ in range(_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _new_allocator(trt: Any, memory: DeviceMemory) -> Any:
    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.shapes: dict[str, Shape] = {}

        def reallocate_output(self, name: str, old: int, size: int, alignment: int, stream: int = 0) -> int:
            return memory.reserve(name, size)

        reallocate_output_async = reallocate_output  # Its name from TensorRT 10.

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shapes[name] = tuple(shape)

    return Allocator()
