"""Reading and writing ONNX files, holding a few weights at a time in memory."""

import logging
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from calibrant.errors import CalibrantError
from calibrant.sources import wire
from calibrant_workers.graph.weights import (
    NUMBER_TYPES,
    WEIGHT_BYTES,
    LocateWeights,
    attach_external_weights,
    files_beside,
    is_weight,
    tensor_in_file,
)
from calibrant_workers.open_file import OpenFile
from calibrant_workers.thread_pool import array_threads, in_order, side_by_side

# Protobuf stops at 2 GiB; the margin is for the graph itself.
SINGLE_FILE_BYTES = 1900 * 2**20

# It logs each loose end of a broken graph, of which planning reports the first.
logging.getLogger("onnx_ir").setLevel(logging.ERROR)

_ALIGNMENT = 4096  # Lets a runtime map external weights instead of copying them.
_OTHER_FORMATS = {
    b"version https://git-lfs": "it is a Git LFS pointer; run `git lfs pull`",
    b"PK\x03\x04": "it is a zip archive, such as a PyTorch or Keras checkpoint; export it to ONNX",
    b"\x80": "it looks like a pickled checkpoint; export it to ONNX",
    b"\x89HDF": "it is an HDF5 checkpoint; export it to ONNX",
    b"\x1f\x8b": "it is compressed with gzip; unpack it",
    b"<": "it looks like a web page; download it again",
}


class _NoModelError(Exception):
    """The file is protobuf, but holds no model that can be used."""


def load_model(path: Path, *, name: str | None = None, locate: LocateWeights | None = None) -> ir.Model:
    """Load a model whose weights are read from disk each time they are used.

    The file may be removed afterwards, but not written over in place. `name` stands for it in messages.
    """
    try:
        with path.open("rb") as file:
            model = _parse(file, OpenFile(path))
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        raise CalibrantError("not_found", f"model {name or path} is not a file") from error
    except (_NoModelError, wire.WireError, DecodeError) as error:
        cause = _explain(path, error)
        raise CalibrantError("invalid_model", f"{name or path} is not a valid ONNX model: {cause}") from error
    attach_external_weights(model, locate or files_beside(path))
    return model


def weights_path(model: Path) -> Path:
    return model.with_name(f"{model.name}.data")


def save_model(model: ir.Model, path: Path) -> None:
    """Write one file or, near protobuf's limit of 2 GiB, the weights to `<name>.data` beside it."""
    data, weights = weights_path(path), _weights(model)
    path.parent.mkdir(parents=True, exist_ok=True)
    if sum(tensor.nbytes for tensor in weights.values()) <= SINGLE_FILE_BYTES:
        with _replacing(path) as file:
            _write_whole(model, file)
        data.unlink(missing_ok=True)
        return
    with _replacing(data) as file:
        places = []
        for tensor in _computed(weights.values()):
            places.append((data.name, file.seek(-file.tell() % _ALIGNMENT, 1)))
            _write_tensor(tensor, file)
    _write_graph(model, weights, places, path)


def save_to_run(model: ir.Model, path: Path) -> None:
    """With a file for each weight: threads write them side by side, and ONNX Runtime maps them."""
    weights, folder = _weights(model), weights_path(path)
    shutil.rmtree(folder, ignore_errors=True)  # A session may still have its files mapped.
    folder.mkdir(parents=True)

    def write(number: int, tensor: ir.TensorProtocol) -> tuple[str, int]:
        with (folder / str(number)).open("wb") as file:
            _write_tensor(tensor, file)
        return f"{folder.name}/{number}", 0

    _write_graph(model, weights, side_by_side(lambda pair: write(*pair), enumerate(weights.values())), path)


def _weights(model: ir.Model) -> dict[ir.Value, ir.TensorProtocol]:
    return {
        value: value.const_value
        for graph in model.graphs()
        for value in graph.initializers.values()
        if value.const_value is not None and is_weight(value.const_value)
    }


def _write_graph(
    model: ir.Model, weights: dict[ir.Value, ir.TensorProtocol], places: list[tuple[str, int]], path: Path
) -> None:
    """`places` has each weight's file and offset."""
    try:
        for (value, tensor), place in zip(weights.items(), places, strict=True):
            shape = ir.Shape(tensor.shape.numpy())
            value.const_value = ir.ExternalTensor(*place, tensor.nbytes, tensor.dtype, shape=shape, name="")
        with _replacing(path) as file:
            file.write(ir.to_proto(model).SerializeToString())
    finally:
        for value, tensor in weights.items():
            value.const_value = tensor


def outline(model: ir.Model) -> onnx.ModelProto:
    """Return the model with its weights as inputs: small enough for ONNX's own tools whatever its size."""
    with _without_weights(model) as weights:
        proto = ir.to_proto(model)
    listed = {value.name for value in proto.graph.input}
    proto.graph.input.extend(
        onnx.helper.make_tensor_value_info(name, tensor.dtype.value, tensor.shape.numpy())
        for name, tensor in weights.items()
        if name not in listed
    )
    return proto


@contextmanager
def _without_weights(model: ir.Model) -> Iterator[dict[str, ir.TensorProtocol]]:
    initializers = dict(model.graph.initializers)
    weights = {
        name: value.const_value
        for name, value in initializers.items()
        if value.const_value is not None and is_weight(value.const_value)
    }
    for name in weights:
        del model.graph.initializers[name]
    try:
        yield weights
    finally:
        model.graph.initializers.clear()
        model.graph.initializers.update(initializers)


def _write_whole(model: ir.Model, file: BinaryIO) -> None:
    with _without_weights(model) as weights:
        proto = ir.to_proto(model)
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")
    headers = []
    for name, tensor in weights.items():
        header = onnx.TensorProto(name=name, data_type=tensor.dtype.value, dims=tensor.shape.numpy())
        start = header.SerializeToString() + wire.field_header(wire.TENSOR_RAW_DATA, tensor.nbytes)
        headers.append(wire.field_header(wire.GRAPH_INITIALIZER, len(start) + tensor.nbytes) + start)
    size = len(graph) + sum(map(len, headers)) + sum(tensor.nbytes for tensor in weights.values())
    file.write(proto.SerializeToString() + wire.field_header(wire.MODEL_GRAPH, size) + graph)
    for start, tensor in zip(headers, _computed(weights.values()), strict=True):
        file.write(start)
        _write_tensor(tensor, file)


def _computed(tensors: Iterable[ir.TensorProtocol]) -> Iterator[ir.TensorProtocol]:
    def compute(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        is_lazy = isinstance(tensor, ir.LazyTensor) and tensor.dtype.bitwidth >= 8
        return ir.Tensor(tensor.numpy(), tensor.dtype) if is_lazy else tensor

    return in_order(compute, tensors, array_threads())


def _write_tensor(tensor: ir.TensorProtocol, file: BinaryIO) -> None:
    if isinstance(tensor, ir.Tensor | ir.LazyTensor):
        tensor.tofile(file)  # Spares the copy that `tobytes` makes.
    else:
        file.write(tensor.tobytes())


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """A loaded model may still be reading the old file, so that one is never written over."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, path.name)
        with partial.open("wb") as file:
            yield file
        partial.replace(path)


def _parse(file: BinaryIO, source: OpenFile) -> ir.Model:
    proto = onnx.ModelProto()
    weights: dict[str, ir.TensorProtocol] = {}
    for field in wire.fields(file, 0, source.size):
        if field.number != wire.MODEL_GRAPH:
            proto.MergeFromString(wire.read_field(file, field))
            continue
        for part in wire.fields(file, field.content, field.end):
            if part.number == wire.GRAPH_INITIALIZER and part.end - part.content > WEIGHT_BYTES:
                header = proto.graph.initializer.add()
                if (weight := _parse_weight(file, source, part, header)) is not None:
                    weights[header.name] = weight
            else:
                proto.graph.MergeFromString(wire.read_field(file, part))
    if not proto.graph.output:
        raise _NoModelError("it has no graph with outputs")
    if proto.graph.sparse_initializer:
        raise _NoModelError("it has sparse weights, which TensorRT does not read; export it with dense ones")
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        raise _NoModelError from error
    for name, weight in weights.items():
        model.graph.initializers[name].const_value = weight
    return model


def _parse_weight(
    file: BinaryIO, source: OpenFile, initializer: wire.Field, header: onnx.TensorProto
) -> ir.TensorProtocol | None:
    """Read all of a tensor but its raw bytes into `header`, and return those as a lazy tensor."""
    raw = None
    for field in wire.fields(file, initializer.content, initializer.end):
        if field.number == wire.TENSOR_RAW_DATA:
            raw = field
        else:
            header.MergeFromString(wire.read_field(file, field))
    if raw is None:
        return None
    if header.data_type not in NUMBER_TYPES:
        raise _NoModelError(f'weight "{header.name}" has the type {header.data_type}, which is no number')
    weight = tensor_in_file(source, raw.content, ir.DataType(header.data_type), list(header.dims))
    if min(header.dims, default=0) < 0 or weight.nbytes != raw.end - raw.content:
        raise _NoModelError(f'weight "{header.name}" does not hold as many values as its shape says')
    return weight


def _explain(path: Path, error: BaseException) -> str:
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        return "the file is empty"
    while error.__cause__:
        error = error.__cause__
    known = (cause for magic, cause in _OTHER_FORMATS.items() if start.startswith(magic))
    return next(known, str(error).partition("\n")[0][:300])
