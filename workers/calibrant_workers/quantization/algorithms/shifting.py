"""Shifting a ReLU's result down, so that it uses all 256 levels although TensorRT takes only signed ones.

Relu(z) - c is Clip(z - c, min=-c). The layer before takes c from its bias, and each reader gives it back in
its own. With c at 128 steps, zero stays exact and the Q's saturation does the clipping, so no node is left.
"""

from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir

from calibrant_workers.arrays import Array
from calibrant_workers.graph.editing import replace_node
from calibrant_workers.graph.tensors import is_op, only_consumer
from calibrant_workers.quantization.algorithms.padding import pad_apart
from calibrant_workers.quantization.bias import add_bias, add_to_constant, response
from calibrant_workers.quantization.grids import FP16_MAX, INT8, QuantizedWeight, storable
from calibrant_workers.quantization.layers import Layer, find_layer
from calibrant_workers.quantization.matrices import as_matrix, from_matrix, is_one_matrix, per_column
from calibrant_workers.quantization.rewriter import Rewriter, constant_of, input_of, is_constant

_BELOW, _ABOVE = INT8.limit + 1, INT8.limit  # Levels on each side of zero.
_QUIET_INPUTS = 16
_FP16_ERROR = 2**-11 / 3**0.5  # About its root mean square, as a share of the value.


def shift_and_range(peak: float) -> tuple[float, float]:
    """For values from 0 to `peak`. FP16 holds the step exactly, or zero would fall between two levels."""
    step = float(storable(np.asarray(peak / (_BELOW + _ABOVE)), ir.DataType.FLOAT16))
    return _BELOW * step, _ABOVE * step


def halving_the_step(amax: float) -> tuple[float, float]:
    """For a tensor that had this range unshifted. What was on a level, as a background is, stays on one."""
    return shift_and_range(amax / INT8.limit / 2 * (_BELOW + _ABOVE))


def can_shift(value: ir.Value, quantized: Collection[str]) -> bool:
    """Not before padding, which would stand for c and not for zero."""
    return _can_lower(value, quantized) and all(
        is_one_matrix(layer) and not layer.is_padded
        if (layer := find_layer(node))
        else is_op(node, "Add") and _bias_in(node, quantized)
        for node in _readers(value)
    )


def can_shift_with_a_pad(value: ir.Value, quantized: Collection[str]) -> bool:
    """One that fills with -c. It takes a Q of its own, so the convolution must be the only reader."""
    node = _only_reader(value)
    if node is None or not is_op(node, "Conv") or node.attributes.get_int("group", 1) > 1:
        return False
    return any(node.attributes.get_ints("pads", [])) and _can_lower(value, quantized)


def shift(rewriter: Rewriter, value: ir.Value, amount: float, quantized: Collection[str]) -> None:
    """The ReLU becomes a Clip of the same name."""
    relu = _relu_behind(value)
    assert relu is not None
    assert value.dtype is not None
    _raise(rewriter, _bias_behind(input_of(relu, 0), quantized), -amount)
    for node in _readers(value):
        if layer := find_layer(node):
            offsets = np.full(layer.input_channels, amount, np.float32)
            add_bias(rewriter, layer, response(rewriter, layer, offsets))
            if layer.is_padded:
                pad_apart(rewriter, node, -amount)
        else:
            _raise(rewriter, _bias_in(node, quantized), amount)
    relu.op_type = "Clip"
    relu.resize_inputs(2)
    relu.replace_input_with(1, rewriter.constant(f"{value.name}_floor", value.dtype.numpy().type(-amount)))


def fit_bias_to_fp16(
    layer: Layer, weight: QuantizedWeight, mean: Array, bias: Array
) -> tuple[QuantizedWeight, Array]:
    """Return the weight and what to add to the bias, so that FP16 holds it and the results stay as they are.

    Giving the shift back makes a bias so large that its rounding would cost what the shift gains. The
    quietest inputs are nearly always at the lowest level, so a step in a few of their weights restores it.
    """
    codes = as_matrix(layer, weight.codes).astype(np.int16)
    scales = weight.scales.reshape(codes.shape[:2])
    wanted = bias.clip(-FP16_MAX, FP16_MAX).astype(np.float16).astype(np.float32) - bias
    left, groups = -wanted.reshape(scales.shape), np.arange(layer.groups)
    for column in np.argsort(mean, axis=1, kind="stable").T[: min(_QUIET_INPUTS, mean.shape[1] // 8)]:
        old, effect = codes[groups, :, column], scales * mean[groups, column, None].clip(max=-1e-20)
        new = (old + np.rint(left / effect).clip(-1, 1) * (old != 0)).clip(
            -_ABOVE, _ABOVE
        )  # Pruned stays so.
        codes[groups, :, column], left = new, left - (new - old) * effect
    return QuantizedWeight(from_matrix(layer, codes.astype(np.int8)), weight.scales), wanted


def offset_noise(layer: Layer, weight: QuantizedWeight, mean: Array, errors: Array) -> float:
    """The noise of rounding a product to FP16 before its bias, over that of its input's rounding `errors`.

    A shifted input's mean is far from zero, so the product holds an offset that only the bias takes away.
    """
    matrix = as_matrix(layer, weight.codes).astype(np.float32) * weight.scales.reshape(layer.groups, -1, 1)
    offsets = np.einsum("gok,gk->go", matrix, mean)
    from_input = np.einsum("gok,gok,gk->", matrix, matrix, per_column(layer, errors.var(0)))
    return float(np.square(offsets * _FP16_ERROR).sum()) / (float(from_input) + 1e-30)


def leave_to_saturation(model: ir.Model, clips: Collection[str]) -> None:
    """Remove those of these Clips that only a Q reads, and that clip nothing more than it does."""
    for node in [each for each in model.graph if each.name in clips]:
        value = node.outputs[0]
        while (passing := _only_reader(value)) and is_op(passing, "MaxPool", "Pad"):
            value = passing.outputs[0]
        floor = node.inputs[1]
        if all(
            is_op(reader, "QuantizeLinear")
            and is_constant(floor)
            and float(constant_of(floor)) <= -_BELOW * float(constant_of(reader.inputs[1]))
            for reader in _readers(value)
        ):
            replace_node(node, input_of(node, 0))
    if clips:
        Rewriter(model).finish()


def _readers(value: ir.Value) -> Iterator[ir.Node]:
    return (use.node for use in list(value.uses()) if use.node.op_type != "Shape")


def _only_reader(value: ir.Value) -> ir.Node | None:
    readers = list(_readers(value))
    return readers[0] if len(readers) == 1 else None


def _can_lower(value: ir.Value, quantized: Collection[str]) -> bool:
    relu = _relu_behind(value)
    return relu is not None and _bias_behind(input_of(relu, 0), quantized) is not None


def _relu_behind(value: ir.Value) -> ir.Node | None:
    node = value.producer()
    if node is None or not is_op(node, "MaxPool", "Relu") or not only_consumer(input_of(node, 0)):
        return None
    return node if node.op_type == "Relu" else _relu_behind(input_of(node, 0))


def _bias_behind(value: ir.Value, quantized: Collection[str]) -> Layer | ir.Node | None:
    """What can add a number to this value for nothing. One with a pair has a range, and so must not move."""
    node = value.producer()
    if node is None or value.name in quantized or not only_consumer(value):
        return None
    if is_op(node, "Add"):
        return _bias_in(node, quantized)
    has_bias = is_op(node, "Conv", "Gemm") and all(map(is_constant, filter(None, node.inputs[2:])))
    return find_layer(node) if has_bias and node.attributes.get_float("beta", 1) == 1 else None


def _bias_in(total: ir.Node, quantized: Collection[str]) -> Layer | ir.Node | None:
    if any(map(is_constant, total.inputs)):
        return total
    return next(filter(None, (_bias_behind(input_of(total, index), quantized) for index in (0, 1))), None)


def _raise(rewriter: Rewriter, holder: Layer | ir.Node | None, amount: float) -> None:
    assert holder is not None
    if isinstance(holder, Layer):
        alpha = rewriter.nodes[holder.name].attributes.get_float("alpha", 1)
        add_bias(rewriter, holder, np.full(holder.output_channels, amount / alpha))
    else:
        add_to_constant(rewriter, holder, is_constant(holder.inputs[1]), np.asarray(amount))
