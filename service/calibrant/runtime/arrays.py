"""Where the tensors of one call lie: in NumPy arrays that are copied, or in the caller's own on the GPU."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calibrant.errors import CalibrantError
from calibrant.runtime.device import DeviceMemory

Shape = tuple[int, ...]
DType = np.dtype[Any]

_ALIGNMENT = 256  # Of every address that TensorRT is given.


class Arrays:
    """Outputs are NumPy's. An input that is on the GPU already is read there."""

    def __init__(self, memory: DeviceMemory) -> None:
        self._memory = memory

    def put(self, name: str, given: Any, dtype: DType) -> tuple[Shape, int]:
        """Return an input's shape, and its address on the GPU."""
        if (described := getattr(given, "__cuda_array_interface__", None)) is None:
            array = on_host(name, given, dtype)
            return array.shape, self._memory.upload(name, array)
        shape = tuple(map(int, described["shape"]))
        if np.dtype(described["typestr"]) != dtype or not _is_dense(shape, described.get("strides"), dtype):
            raise mismatch(f'input "{name}" is on the GPU, so it has to be {dtype} in row-major order')
        self._memory.device.cuda.Context.synchronize()  # Any stream may still be writing it.
        return shape, self._aligned(name, int(described["data"][0]), math.prod(shape) * dtype.itemsize)

    def make(self, name: str, shape: Shape, dtype: DType) -> int:
        """Return the address for an output."""
        return self._memory.reserve(name, math.prod(shape) * dtype.itemsize)

    def wait(self) -> None:
        """Until the caller's own work on the arrays is done."""

    def take(self, name: str, shape: Shape, dtype: DType) -> Any:
        return self._memory.download(name, shape, dtype)

    def _aligned(self, name: str, address: int, size: int) -> int:
        if size and not address % _ALIGNMENT:
            return address
        self.wait()
        self._memory.copy(own := self._memory.reserve(name, size), address, size)
        return own


class _LibraryArrays(Arrays, ABC):
    """The library allocates each output, so that the caller owns it and the next call leaves it alone."""

    def __init__(self, memory: DeviceMemory, library: Any) -> None:
        super().__init__(memory)
        self._library, self._number = library, memory.device.number
        self._held: dict[str, Any] = {}

    @staticmethod
    @abstractmethod
    def gpu_of(library: Any, given: Any) -> int | None:
        """None for anything but the library's own array on a GPU."""

    @abstractmethod
    def _dense(self, given: Any, dtype: DType) -> Any: ...

    @abstractmethod
    def _empty(self, shape: Shape, dtype: DType) -> Any: ...

    @abstractmethod
    def _address(self, array: Any) -> int: ...

    def put(self, name: str, given: Any, dtype: DType) -> tuple[Shape, int]:
        if (number := self.gpu_of(self._library, given)) is None:
            return super().put(name, given, dtype)
        if number != self._number:
            raise mismatch(f'input "{name}" is on GPU {number}, and the engine on GPU {self._number}')
        array = self._held[name] = _unchanged(name, given, self._dense(given, dtype), dtype)
        shape = tuple(array.shape)
        return shape, self._aligned(name, self._address(array), math.prod(shape) * dtype.itemsize)

    def make(self, name: str, shape: Shape, dtype: DType) -> int:
        array = self._held[name] = self._empty(shape, dtype)
        return self._address(array) or self._memory.reserve(name, 0)

    def take(self, name: str, shape: Shape, dtype: DType) -> Any:
        if name not in self._held:  # Its shape was not known before the run.
            size = math.prod(shape) * dtype.itemsize
            self._memory.copy(self.make(name, shape, dtype), self._memory.reserve(name, size), size)
        return self._held[name]


class _Torch(_LibraryArrays):
    @staticmethod
    def gpu_of(library: Any, given: Any) -> int | None:
        return int(given.get_device()) if isinstance(given, library.Tensor) and given.is_cuda else None

    def wait(self) -> None:
        self._library.cuda.current_stream(self._number).synchronize()

    def _dense(self, given: Any, dtype: DType) -> Any:
        return given.to(getattr(self._library, dtype.name)).contiguous()

    def _empty(self, shape: Shape, dtype: DType) -> Any:
        torch = self._library
        return torch.empty(shape, dtype=getattr(torch, dtype.name), device=torch.device("cuda", self._number))

    def _address(self, array: Any) -> int:
        return int(array.data_ptr())


class _CuPy(_LibraryArrays):
    @staticmethod
    def gpu_of(library: Any, given: Any) -> int | None:
        return int(given.device.id) if isinstance(given, library.ndarray) else None

    def wait(self) -> None:
        self._library.cuda.get_current_stream().synchronize()

    def _dense(self, given: Any, dtype: DType) -> Any:
        return given.astype(dtype, order="C", copy=False)

    def _empty(self, shape: Shape, dtype: DType) -> Any:
        return self._library.empty(shape, dtype)

    def _address(self, array: Any) -> int:
        return int(array.data.ptr)


_KINDS: dict[str, type[_Torch | _CuPy]] = {"torch": _Torch, "cupy": _CuPy}


def arrays_like(inputs: Iterable[Any], memory: DeviceMemory) -> Arrays:
    for given in inputs:
        for module, kind in _KINDS.items():
            if (library := sys.modules.get(module)) and kind.gpu_of(library, given) is not None:
                return kind(memory, library)
    return Arrays(memory)


def on_host(name: str, given: Any, dtype: DType) -> NDArray[Any]:
    try:
        array = np.asarray(given)
        with np.errstate(invalid="ignore"):
            converted = np.asarray(array, dtype, order="C")
    except (TypeError, ValueError) as error:
        raise mismatch(f'input "{name}" is not an array of numbers: {error}') from None
    return np.asarray(_unchanged(name, array, converted, dtype))


def mismatch(message: str) -> CalibrantError:
    return CalibrantError("input_mismatch", message)


def _unchanged(name: str, given: Any, converted: Any, dtype: DType) -> Any:
    """Floats may be rounded, but a normalised picture must not pass for bytes."""
    if converted is not given and dtype.kind in "biu" and (converted != given).any():
        raise mismatch(f'input "{name}" takes {dtype}, which cannot hold the {given.dtype} values given')
    return converted


def _is_dense(shape: Shape, strides: Shape | None, dtype: DType) -> bool:
    steps = (math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))
    return not strides or all(n < 2 or a == b for n, a, b in zip(shape, strides, steps, strict=True))
