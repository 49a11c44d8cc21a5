"""Q/DQ on attention's two products, in the form that TensorRT fuses into one 8-bit kernel.

That takes a pair on the queries, keys, probabilities and values, and the next layer's pair straight after.
Anything else is done before the heads are split, where it joins a kernel that runs anyway.
"""

from collections.abc import Mapping

import numpy as np

from calibrant_workers.arrays import Array, library_of, on_host, reduced
from calibrant_workers.graph.editing import replace_node
from calibrant_workers.quantization.attention_blocks import Block
from calibrant_workers.quantization.bias import after_bias
from calibrant_workers.quantization.grids import INT8, Grid
from calibrant_workers.quantization.optional_pairs import OptionalPairs
from calibrant_workers.quantization.rewriter import Rewriter, input_of, peak

_HEAD_SIZES = (16, 32, 64)
_LONGEST = 512
# A long text's probabilities round to 0, which only long samples show. Calibrated on up to 63 tokens, MiniLM
# loses 4 dB to these pairs at 128 tokens, 8 at 256 and 15 at 512.
_LONGEST_UNSEEN, _MOST_GROWTH = 128, 2
_QUERIES, _KEYS, _VALUES = 0, 1, 3
_PROBABILITY_RANGES = np.array([1, 0.9, 0.8, 0.7, 0.5, 0.35, 0.25, 0.125, 0.06, 0.03])
_SAFE_RANGES = 4  # The others would clip the greater probabilities of a text shorter than any in the data.
_VALUE_RANGES = 2 ** (np.arange(-8, 3) / 4)  # Times the first batch's peak.
_SEARCHED_VALUES = 1 << 19


class Attention(OptionalPairs):
    def __init__(self, block: Block, growth: tuple[float, float], *, pins_layout: bool) -> None:
        """`growth` is how many times shorter and longer than the data a profile's inputs may be."""
        super().__init__(block.edges)
        self._block, self._growth, self._pins_layout = block, growth[1], pins_layout
        self._chance_ranges = _PROBABILITY_RANGES[: _SAFE_RANGES if growth[0] > 1 else None]
        self._longest = _LONGEST if self._growth <= _MOST_GROWTH else _LONGEST_UNSEEN
        self._fits = True
        self._extremes: list[Array] = []  # The queries' and keys' least and greatest, by head and channel.
        self._value_ranges, self._peak, self._searched = np.empty(0), 0.0, 0
        self._errors = [np.zeros(len(self._chance_ranges)), np.zeros(len(_VALUE_RANGES))]

    @property
    def watched(self) -> list[str]:
        return [*super().watched, self._block.merged]

    @property
    def is_usable(self) -> bool:
        return self._fits and self._peak > 0

    def watch(self, activations: Mapping[str, Array]) -> None:
        query, key, chances, value, merged = operands = [
            activations[name].astype(np.float32, copy=False) for name in self.watched
        ]
        self._fits &= (
            query.shape[:-2] == key.shape[:-2] == value.shape[:-2]
            and query.shape[-1] == value.shape[-1] in _HEAD_SIZES
            and 1 < min(chances.shape[1:]) <= max(chances.shape[-2:]) * self._growth <= self._longest
            and all(np.isfinite(reduced(each, "sum")) for each in operands)
        )
        by_head = query.ndim == 4 and query.shape[1] * query.shape[3] == self._block.reader.input_channels
        self._fits &= by_head or not (self._block.smoothing or any(self._block.splits))
        if self._fits and not self._extremes:
            self._fits = not self._block.smoothing or _keeps_channels(chances @ value, merged)
            self._pins_layout &= by_head and merged.shape[:-1] == (len(query), query.shape[2])
        if not self._fits:
            return
        # Each head's channels side by side, as they are before the split.
        rows = [
            each.swapaxes(1, 2).reshape(-1, each.shape[1] * each.shape[3]) if by_head else each.reshape(-1, 1)
            for each in (query, key.swapaxes(-1, -2))
        ]
        seen = [np.stack([reduced(each, "min", 1), reduced(each, "max", 1)]) for each in rows]
        self._extremes = [
            np.stack([np.minimum(old[0], new[0]), np.maximum(old[1], new[1])])
            for old, new in zip(self._extremes or seen, seen, strict=True)
        ]
        self._head_size = value.shape[-1]
        for _, op, constant in self._block.smoothing:
            by_channel = library_of(value).asarray(constant.reshape(-1, 1, self._head_size))
            value = value * by_channel if op == "Mul" else value + by_channel
        self._peak = max(self._peak, peak(value))
        if self._searched < _SEARCHED_VALUES and self._peak:
            rows = -(-(_SEARCHED_VALUES - self._searched) // value[0].size)
            self._search(chances[:rows], value[:rows])

    def _search(self, chances: Array, value: Array) -> None:
        """A token that draws all the attention often has values near zero, so clipping may gain much."""
        self._value_ranges = self._value_ranges if self._searched else self._peak * _VALUE_RANGES
        self._searched += value.size

        def error(values: Array, amax: float) -> Array:
            step = np.float32(amax / INT8.limit)
            xp = library_of(values)
            errors: Array = xp.multiply(INT8.snap(xp.divide(values, step)), step) - values
            return errors

        self._errors[0] += [_power(error(chances, amax) @ value) for amax in self._chance_ranges]
        self._errors[1] += [_power(chances @ error(value, amax)) for amax in self._value_ranges]

    def prepare(self, rewriter: Rewriter, grid: Grid) -> dict[str, float]:
        for name, op, constant in self._block.smoothing:  # Each row of probabilities adds up to 1.
            replace_node(rewriter.nodes[name], input_of(rewriter.nodes[name], 0))
            self._apply(rewriter, _VALUES, op, constant)
        if self._pins_layout and self._block.reader.op == "MatMul":
            _pin_layout(rewriter, self._block)
        searched = self._chance_ranges[self._errors[0].argmin()], self._value_ranges[self._errors[1].argmin()]
        ranges = *self._balance(rewriter), *(searched if grid is INT8 else (1, self._peak))
        return {edge.tensor: max(float(amax), 1e-6) for edge, amax in zip(self.edges, ranges, strict=True)}

    def _balance(self, rewriter: Rewriter) -> list[float]:
        """Softmax ignores an offset of the keys, and a channel's factor can move between queries and keys."""
        queries, keys = self._extremes
        if self._block.splits[_QUERIES] and self._block.splits[_KEYS]:
            centres = keys.mean(0)
            reaches = [np.abs(each).max(0) for each in (queries, keys - centres)]
            reaches = [np.maximum(each, max(each.max() / 64, 1e-6)) for each in reaches]
            factors = np.sqrt(reaches[0] / reaches[1])
            self._apply(rewriter, _QUERIES, "Mul", 1 / factors)
            self._apply(rewriter, _KEYS, "Add", -centres)
            self._apply(rewriter, _KEYS, "Mul", factors)
            queries, keys = queries / factors, (keys - centres) * factors
        return [float(np.abs(each).max()) for each in (queries, keys)]

    def _apply(self, rewriter: Rewriter, operand: int, op: str, by_channel: Array) -> None:
        edge, split = self.edges[operand], self._block.splits[operand]
        if split:
            node, index, constant = (
                rewriter.nodes[split.node],
                0,
                by_channel / (split.factor if op == "Add" else 1),
            )
        else:
            node, index, constant = (
                rewriter.nodes[edge.node],
                edge.index,
                by_channel.reshape(-1, 1, self._head_size),
            )
        source, name = input_of(node, index), f"{edge.tensor}_{op}"
        dtype = input_of(rewriter.nodes[edge.node], edge.index).dtype
        assert dtype is not None
        node.replace_input_with(
            index,
            rewriter.add(
                op, [source, rewriter.constant(f"{name}_by", constant.astype(dtype.numpy()))], name, dtype
            ),
        )


def _power(errors: Array) -> float:
    return float(reduced(errors * errors, "sum"))


def _keeps_channels(result: Array, merged: Array) -> bool:
    """Whether the next layer's channels are each head's in turn, however the exporter wrote that."""
    by_head = on_host((result * result).sum((0, 2))).ravel()
    by_channel = on_host((merged * merged).reshape(-1, by_head.size).sum(0))
    return bool(np.allclose(by_channel, by_head, rtol=0.01))


def _pin_layout(rewriter: Rewriter, block: Block) -> None:
    """The kernel writes the length first. Unless it is undone here, TensorRT-RTX carries that on."""
    node = rewriter.nodes[block.reader.name]
    source, result = input_of(node, 0), node.outputs[0]
    if (
        block.reader.weight_index != 1
        or source.shape is None
        or len(source.shape) != 3
        or len(block.reader.weight_shape) != 2
    ):
        return
    if (biased := after_bias(result)) is not result:
        result.shape, result = None, biased
    readers, swap = list(result.uses()), [1, 0, 2]
    node.replace_input_with(
        0, rewriter.add("Transpose", [source], f"{source.name}_by_length", source.dtype, perm=swap)
    )
    rewriter.take_over(
        result,
        rewriter.add("Transpose", [result], f"{result.name}_by_sample", result.dtype, perm=swap),
        readers,
    )
    result.shape = None
