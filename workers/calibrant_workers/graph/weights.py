"""Weights that stay in their file until they are asked for, so that a model of any size loads at once."""

import math
from collections.abc import Callable, MutableMapping
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import onnx
import onnx_ir as ir

from calibrant.errors import CalibrantError
from calibrant_workers.open_file import OpenFile

LocateWeights = Callable[[str], Path]

# Anything smaller may be a shape or a list of axes, which shape inference has to see.
WEIGHT_BYTES = 1024
NUMBER_TYPES = frozenset(ir.DataType) - {ir.DataType.UNDEFINED, ir.DataType.STRING}


def is_weight(tensor: ir.TensorProtocol | None) -> bool:
    return tensor is not None and tensor.dtype != ir.DataType.STRING and tensor.nbytes > WEIGHT_BYTES


def is_complete(tensor: onnx.TensorProto) -> bool:
    """Whether a tensor holds as many values as its shape says. ONNX IR reads one that has none as zeros."""
    count = math.prod(tensor.dims)
    if tensor.data_type == ir.DataType.STRING:
        return len(tensor.string_data) == count
    if tensor.data_type not in NUMBER_TYPES or min(tensor.dims, default=0) < 0:
        return False
    dtype = ir.DataType(tensor.data_type)
    size = (count * dtype.bitwidth + 7) // 8
    if tensor.HasField("raw_data"):
        return len(tensor.raw_data) == size
    listed = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(dtype)))
    if dtype.bitwidth in (2, 4):  # These are packed, a byte to an entry.
        return listed == size
    return listed == count * (2 if dtype.numpy().kind == "c" else 1)


def tensor_in_file(file: OpenFile, offset: int, dtype: ir.DataType, shape: list[int]) -> ir.LazyTensor:
    def read() -> ir.TensorProtocol:
        if dtype.bitwidth >= 8:
            values = np.empty(shape, dtype.numpy())
            file.read_into(values, offset)
            return ir.Tensor(values, dtype)
        packed = np.empty(tensor.nbytes, np.uint8)
        file.read_into(packed, offset)
        return ir.serde.TensorProtoTensor(
            onnx.TensorProto(data_type=dtype.value, dims=shape, raw_data=packed.tobytes())
        )

    tensor = ir.LazyTensor(read, dtype, ir.Shape(shape))
    return tensor


def files_beside(model: Path) -> LocateWeights:
    """Find external weights in a model's folder, and refuse a link that leads out of it."""

    def locate(location: str) -> Path:
        path = (model.parent / location).resolve()
        # A Hugging Face cache links the model and its weights alike into one folder of blobs.
        if not path.is_relative_to(model.parent.resolve()) and path.parent != model.resolve().parent:
            raise _outside_folder(location)
        if not path.is_file():
            raise missing_weights(location)
        return path

    return locate


def missing_weights(location: str) -> CalibrantError:
    return CalibrantError(
        "missing_weights",
        f'the model keeps its weights in "{location}", which is not beside it; '
        "put the file there, or give its place under model_files",
    )


def attach_external_weights(model: ir.Model, locate: LocateWeights) -> None:
    """Replace every reference to a side file by a tensor that no longer depends on the file's path."""
    files: dict[str, OpenFile] = {}

    def attach(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        if tensor.dtype not in NUMBER_TYPES or min(tensor.shape.numpy(), default=0) < 0:
            raise CalibrantError(
                "invalid_model",
                f'weight "{tensor.name}" is {tensor.dtype} {tensor.shape}, which no file can hold; '
                "export the model again",
            )
        location, offset = str(tensor.location), tensor.offset or 0
        if location not in files:
            files[location] = OpenFile(locate(_inside_folder(location)))
        file = files[location]
        if not 0 <= offset <= file.size - tensor.nbytes or tensor.length not in (None, 0, tensor.nbytes):
            raise CalibrantError(
                "invalid_model",
                f'weight "{tensor.name}" needs {tensor.nbytes:,} bytes from offset {offset:,} of '
                f'"{location}", which has {file.size:,}; the file is cut short or belongs to another model',
            )
        return tensor_in_file(file, offset, tensor.dtype, list(tensor.shape.numpy()))

    def attach_in(graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = attach(value.const_value)
        for node in graph:
            attach_among(node.attributes)

    def attach_among(attributes: MutableMapping[str, ir.Attr]) -> None:
        for name, attribute in list(attributes.items()):
            if attribute.value is None:  # It stands for an attribute of its function.
                continue
            if isinstance(attribute.value, ir.ExternalTensor):
                attributes[name] = ir.AttrTensor(name, attach(attribute.value))
            elif attribute.type == ir.AttributeType.TENSORS:
                attributes[name] = ir.AttrTensors(name, [*map(attach, attribute.value)])
            elif attribute.type == ir.AttributeType.GRAPH:
                attach_in(attribute.value)
            elif attribute.type == ir.AttributeType.GRAPHS:
                for graph in attribute.value:
                    attach_in(graph)

    # ONNX Runtime would look for one that is missed here among the worker's own files.
    attach_in(model.graph)
    for function in model.functions.values():
        attach_in(function.graph)
        attach_among(function.attributes)


def _inside_folder(location: str) -> str:
    path = PureWindowsPath(location)  # Splits at either kind of slash.
    if path.anchor or ".." in path.parts or not path.parts or "\0" in location:
        raise _outside_folder(location)
    return str(PurePosixPath(*path.parts))


def _outside_folder(location: str) -> CalibrantError:
    return CalibrantError(
        "unsafe_path",
        f"the model's external data \"{location}\" is outside the model's folder; "
        "save the model again with its weights beside it",
    )
