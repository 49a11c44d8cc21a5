"""Streaming a shard as batches that the model can take."""

import errno
import math
from collections.abc import Collection, Generator, Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from calibrant.errors import CalibrantError
from calibrant.spec.data import DataOptions
from calibrant_workers.arrays import Array
from calibrant_workers.shards import values
from calibrant_workers.shards.batch import Batch, Origin, join
from calibrant_workers.shards.column import UNNAMED, Allocate, Column, DamagedSample, Part
from calibrant_workers.shards.errors import DamageError, MisfitError, UnreadableShard
from calibrant_workers.shards.fitting import Layout, Samples
from calibrant_workers.shards.limits import MAX_HELD_BYTES, check_size
from calibrant_workers.shards.matching import find_labels, is_unnamed, match_inputs
from calibrant_workers.shards.opening import read_parts
from calibrant_workers.shards.picture_inputs import beside_picture
from calibrant_workers.signature import ShapeSpan, TensorSpec, join_spans, per_channel

__all__ = ["Batch", "ShardReader", "ShardStream", "UnreadableShard"]

# A default batch holds about this many values: two ImageNet pictures, or 1,024 tokens.
_BATCH_VALUES = 2**19
_VALUES_PER_TOKEN = 2**9
_MAX_DEFAULT_BATCH = 64
# The largest batch that a default profile allows, however many samples a shard holds.
_MAX_PROFILE_BATCH = 32
# Empty samples take no room, so a tiny file could claim any number of them.
_MAX_EMPTY_SAMPLES = 2**20

_WORKER_FAULTS = {errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM}


class ShardReader:
    """`batch_scale` multiplies the default batch size, up to `scaled_up_to`, for a device with room.

    With `traces`, each batch says where its samples came from, and has their labels and `group`.
    """

    def __init__(
        self,
        inputs: list[TensorSpec],
        spec: DataOptions,
        *,
        batch_scale: int = 1,
        scaled_up_to: float = math.inf,
        traces: bool = False,
        group: str | None = None,
    ) -> None:
        if not inputs:
            raise CalibrantError("data_mismatch", "the model has no inputs, so it takes no data")
        self.inputs = {tensor.name: tensor for tensor in inputs}
        self.spec = spec
        self.layout = Layout(inputs)
        self.traces = traces
        self.label_keys = {*spec.label_keys, *spec.metric_label_keys, *filter(None, [group])}
        self._batch_scale, self._scaled_up_to = batch_scale, scaled_up_to

    def read(
        self, file: Path | BinaryIO, name: str, batch_size: int | None = None, allocate: Allocate = np.empty
    ) -> "ShardStream":
        """`allocate` makes the arrays that the file is read into. A model's fixed batch size always wins."""
        return ShardStream(self, file, name, batch_size, allocate)

    def decode_picture(self, content: bytes) -> Column:
        from calibrant_workers.shards.pictures import PictureDecoder  # Most jobs never need Pillow.

        return PictureDecoder(list(self.inputs.values()), self.spec)(content)

    def default_batch_size(self, rows: Part) -> int:
        kinds = {name: np.dtype(self.inputs[name].dtype) for name in rows}
        # An index into an embedding stands for a whole vector; a mask beside it adds nothing.
        size = max(
            math.prod(column.shape[1:]) * (_VALUES_PER_TOKEN if kinds[name].name in ("int32", "int64") else 1)
            for name, column in rows.items()
        )
        plain = min(_BATCH_VALUES / max(size, 1), _MAX_DEFAULT_BATCH)
        fitting = int(max(min(plain * self._batch_scale, self._scaled_up_to), plain, 1))
        return 1 << (fitting.bit_length() - 1)


class ShardStream:
    """Iterate once. The attributes describe what has been read so far."""

    def __init__(
        self,
        reader: ShardReader,
        file: Path | BinaryIO,
        name: str,
        batch_size: int | None,
        allocate: Allocate,
    ) -> None:
        self._reader, self._file, self._name, self._allocate = reader, file, name, allocate
        self._chosen_size = reader.layout.fixed_batch or batch_size or reader.spec.batch_size
        self._seen = self._usable = 0
        self._wanted: Collection[int] | None = None
        self._padded_to = 0
        self._is_ragged = False  # Its samples differ in shape, so the model takes short batches anyway.
        self.batch_size = self._chosen_size or 1
        self.has_labels = self.has_pictures = False
        self.left_out: list[tuple[int, str]] = []
        self.spans: dict[str, ShapeSpan] = {}
        self.renamed: dict[str, str] = {}  # Inputs that were read from an array of another name.
        self.ranks: dict[str, int] = {}  # Of every array in the latest part, used or not.

    def __iter__(self) -> Generator[Batch]:
        try:
            for batch in self._batches():
                usual = 0 if self._is_ragged else min(self.batch_size, self._padded_to)
                size = self._reader.layout.fixed_batch or usual
                is_short = batch.batched and batch.samples < size
                yield batch.filled_to(size, evenly=bool(self._padded_to)) if is_short else batch
        except MisfitError as error:
            raise CalibrantError(error.code, f"shard {self._name}: {error}") from None
        except DamageError as error:
            raise UnreadableShard(self._name, f"it cannot be read: {str(error)[:300]}") from error
        except OSError as error:
            if not error.errno or error.errno in _WORKER_FAULTS:
                raise
            raise UnreadableShard(self._name, f"it cannot be read: {error.strerror}") from error

    def only(self, wanted: Collection[int], usable: int) -> Self:
        """Give only these of the usable samples, in padded batches: not every model takes a smaller one."""
        self._wanted, self._padded_to = wanted, usable * (len(wanted) < usable)
        return self

    def count(self) -> int:
        """Read to the end, and return the number of samples, bad ones included."""
        for _ in self:
            pass
        return self._seen

    def _batches(self) -> Iterator[Batch]:
        """Batch usable samples only, so that a shard gives the same batches with and without its bad ones."""
        pending: list[Batch] = []
        for samples in self._samples():
            shared = {name: self._read(name, column, np.empty) for name, column in samples.shared.items()}
            self.has_labels |= not samples.labels.keys().isdisjoint(self._reader.spec.label_keys)
            size = samples.count
            if samples.rows:
                size = self._chosen_size or self._reader.default_batch_size(samples.rows)
            start = 0
            while start < samples.count:
                room = size - sum(piece.samples for piece in pending)
                stop = min(start + (room if room > 0 and samples.rows else size), samples.count)
                piece = self._thinned(self._piece(samples, start, stop, shared))
                start = stop
                if not piece.samples:
                    continue
                self._note_shapes(piece, samples.count)
                if pending and not pending[0].can_join(piece):
                    self._is_ragged = True
                    yield join(pending)
                    pending = []
                self.batch_size = size
                pending.append(piece)
                if sum(piece.samples for piece in pending) >= size:
                    yield join(pending)
                    pending = []
            self._seen += samples.count
        if pending:
            yield join(pending)

    def _parts(self) -> Iterator[Part | DamagedSample]:
        with self._file.open("rb") if isinstance(self._file, Path) else nullcontext(self._file) as file:
            yield from read_parts(file, self._name, self._reader.decode_picture, self._reader.inputs)

    def _samples(self) -> Iterator[Samples]:
        reader = self._reader
        for part in self._parts():
            if isinstance(part, DamagedSample):
                self.left_out.append((self._seen, part.reason))
                self._seen += 1
                continue
            self.has_pictures |= (is_picture := any(each.placing for each in part.values()))
            if reader.spec.label_key and "label" in part and is_picture:
                part.setdefault(reader.spec.label_key, part["label"])  # A picture's .cls has no name.
            part = self._with_companions(part) if is_picture and len(reader.inputs) > 1 else part
            self.ranks = {key: column.ndim for key, column in part.items()}
            if len(part) == 1:  # Such as a pickled dictionary of all the inputs.
                values.check_type(next(iter(reader.inputs)), next(iter(part.values())).dtype)
            keys = match_inputs(part, list(reader.inputs.values()), reader.spec.label_key)
            self.renamed |= {name: key for name, key in keys.items() if key != name and not is_unnamed(key)}
            for name, key in keys.items():
                values.check_type(name, part[key].dtype)
                if 0 in (shape := part[key].shape) and max(shape) > _MAX_EMPTY_SAMPLES:
                    raise DamageError(f'input "{name}" claims the shape {list(shape)}, which holds nothing')
            if all(part[key].shape == (0,) for key in keys.values()):
                continue  # An empty list, which has no other axes.
            labels = find_labels(part, keys.values(), reader.label_keys)
            yield from reader.layout.samples({name: part[key] for name, key in keys.items()}, labels)

    def _with_companions(self, part: Part) -> Part:
        """Fill in what a model takes beside a picture, such as its size."""
        placing = next(each.placing for each in part.values() if each.placing)
        missing = [tensor for name, tensor in self._reader.inputs.items() if name not in part]
        filled = {
            t.name: Column.of(each) for t in missing if (each := beside_picture(t, placing)) is not None
        }
        if UNNAMED not in part:
            return part | filled
        lead, *others = sorted(
            (t for t in missing if t.name not in filled), key=lambda t: -len(t.shape or ())
        )
        if others:
            cause = f'a picture does not give input "{others[0].name}", {others[0].shown_shape}'
            raise MisfitError(f"{cause}; save the inputs as .npz")
        named = {name: replace(column, name=part[UNNAMED].name) for name, column in filled.items()}
        return {key or lead.name: column for key, column in part.items()} | named

    def _piece(self, samples: Samples, start: int, stop: int, shared: dict[str, Array]) -> Batch:
        rows = {
            name: self._read(name, column.rows(start, stop), self._allocate)
            for name, column in samples.rows.items()
        }
        faults: dict[int, str] = {}
        for name, array in (shared | rows).items():
            found = values.non_finite_rows(
                array if name in rows else array[np.newaxis], has_siblings=len(self._reader.inputs) > 1
            )
            if found and name not in rows:
                found = dict.fromkeys(range(stop - start), found[0])
            faults |= {row: f'input "{name}" holds {what}' for row, what in found.items()}
        self.left_out += [(self._seen + start + row, faults[row]) for row in sorted(faults)]
        arrays = {name: rows[name] if name in rows else shared[name] for name in self._reader.inputs}
        piece = Batch(arrays, stop - start, 0, frozenset(rows))
        if self._reader.traces:
            piece = replace(piece, origins=tuple(self._origin(samples, row) for row in range(start, stop)))
        piece = piece.without(set(faults)) if faults else piece
        for name in self._reader.spec.inputs if piece.samples else ():
            piece.arrays[name] = piece.arrays[name].astype(self._reader.inputs[name].dtype, copy=False)
        return piece

    def _thinned(self, piece: Batch) -> Batch:
        first, self._usable = self._usable, self._usable + piece.samples
        if self._wanted is None:
            return piece
        unwanted = {row for row in range(piece.samples) if first + row not in self._wanted}
        is_whole = not piece.batched and len(unwanted) < piece.samples  # It cannot be cut.
        return piece if is_whole else piece.without(unwanted)

    def _origin(self, samples: Samples, row: int) -> Origin:
        labels = {key: _label(key, column, row, samples.count) for key, column in samples.labels.items()}
        columns = (samples.rows | samples.shared).values()
        name = next(iter(columns)).name or self._name
        placing = next((column.placing for column in columns if column.placing), None)
        return Origin(self._seen + row, name if samples.count == 1 else "", placing, labels)

    def _read(self, name: str, column: Column, allocate: Allocate) -> Array:
        wanted = np.dtype(self._reader.inputs[name].dtype)
        check_size(
            f'one batch of input "{name}"', math.prod(column.shape) * column.dtype.itemsize, MAX_HELD_BYTES
        )
        if (compact := self._reader.spec.inputs.get(name)) and column.dtype.kind not in "iub":
            scale, offset = per_channel(name, compact, self._reader.inputs[name].shape)
            return values.in_byte_units(name, column.read(), scale, offset, wanted)
        return values.convert(name, column.read(allocate if column.dtype == wanted else np.empty), wanted)

    def _note_shapes(self, piece: Batch, count: int) -> None:
        """The batch axis spans from 1 to the shard's own size, whatever batches it is read in."""
        fixed, spec, inputs = self._reader.layout.fixed_batch, self._reader.spec, self._reader.inputs
        most = fixed or spec.batch_size or min(self._seen + count, _MAX_PROFILE_BATCH)
        spans = {}
        for name, array in piece.arrays.items():
            sizes = array.reshape(-1).tolist() if inputs[name].is_shape else list(array.shape)
            if name in piece.batched:
                spans[name] = ShapeSpan(min=[fixed or 1, *sizes[1:]], max=[most, *sizes[1:]])
            else:
                axes = self._reader.layout.batch_axes(inputs[name])
                least = [min(size, 1) if index in axes else size for index, size in enumerate(sizes)]
                spans[name] = ShapeSpan(min=least, max=sizes)
        self.spans = join_spans([self.spans, spans])


def _label(key: str, column: Column, row: int, count: int) -> Array | str:
    if column.dtype.hasobject:
        return f'labels "{key}" are pickled; save plain arrays'
    if column.shape[:1] == (count,):
        column = column.row(row)
    elif count > 1 and math.prod(column.shape) != count:
        return f'labels "{key}" are {list(column.shape)}, but there are {count} samples'
    elif count > 1:
        return np.asarray(column.read().reshape(-1)[row])
    check_size(f'one of the labels "{key}"', math.prod(column.shape) * column.dtype.itemsize, MAX_HELD_BYTES)
    return column.read()
