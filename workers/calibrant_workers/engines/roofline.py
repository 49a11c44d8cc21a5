"""Estimating an engine's time: for each kernel, a launch and the longer of its arithmetic and its traffic."""

import math
from typing import NamedTuple

from calibrant.hardware.gpu_names import parse_gpu, plain_name
from calibrant_workers.engines.kernels import Kernel, has_sizes, is_whole

LAUNCH_SECONDS = 5e-6


class Card(NamedTuple):
    """Published peaks: dense, in 10^12 operations a second, with FP16 accumulating in FP16."""

    name: str
    fp32: float  # TF32 where the card has it.
    fp16: float
    eight_bit: float
    gb_a_second: float


# The first of each compute capability stands for the cards that are not here.
CARDS = (
    Card("V100", 15.7, 125, 62.8, 900),
    Card("T4", 8.1, 65, 130, 320),
    Card("RTX 2080 Ti", 13.4, 107.6, 215.2, 616),
    Card("A100", 156, 312, 624, 1555),
    Card("A30", 82, 165, 330, 933),
    Card("RTX 3080", 29.8, 119, 238, 760),
    Card("RTX 3090", 35.6, 142, 284, 936),
    Card("A10", 62.5, 125, 250, 600),
    Card("A40", 74.8, 149.7, 299.3, 696),
    Card("RTX 4090", 82.6, 330.3, 660.6, 1008),
    Card("L4", 60, 121, 242, 300),
    Card("L40S", 183, 362, 733, 864),
    Card("H100", 495, 989, 1979, 3350),
    Card("H200", 495, 989, 1979, 4800),
    Card("B200", 1100, 2250, 4500, 8000),
    Card("RTX 5090", 104.8, 419, 838, 1792),
)


def card_for(gpu: str) -> Card:
    capability, name = parse_gpu(gpu), plain_name(gpu)
    return min(
        CARDS, key=lambda card: (abs(parse_gpu(card.name) - capability), plain_name(card.name) != name)
    )


def estimate_seconds(kernels: list[Kernel] | None, card: Card) -> float | None:
    if kernels is None or not has_sizes(kernels):
        return None
    seconds = 0.0
    for kernel in kernels:
        rate = card.eight_bit if kernel.is_eight_bit else card.fp32 if kernel.dtype == "fp32" else card.fp16
        computing, moving = (
            2 * multiply_adds(kernel) / (rate * 1e12),
            _bytes(kernel) / (card.gb_a_second * 1e9),
        )
        seconds += LAUNCH_SECONDS + max(computing, moving)
    return seconds


def quantized_share(kernels: list[Kernel] | None, precision: str) -> float | None:
    """Of the engine's multiply-adds, where its account shows it."""
    if kernels is None or not is_whole(kernels):
        return None
    if not any(kernel.is_in(precision) for kernel in kernels):
        return 0
    products = [kernel for kernel in kernels if kernel.kind != "other"]
    total = sum(map(multiply_adds, products)) if has_sizes(products) else 0
    return sum(multiply_adds(each) for each in products if each.is_in(precision)) / total if total else None


def multiply_adds(kernel: Kernel) -> float:
    """From the sizes of its tensors, since the account does not give them."""
    if kernel.kind == "other" or len(operands := [*kernel.inputs, *kernel.constants]) < 2:
        return 0
    (left, *others), result = operands, max(kernel.outputs, key=lambda each: each.size)
    if not result.size or len(result.shape) < 2:
        return 0
    if kernel.kind == "attention":
        if result is not kernel.outputs[-1]:  # It is a cache that the kernel appends to.
            return 2 * kernel.outputs[-1].size * result.shape[-2]
        keys = others[0].size / (math.prod(result.shape[:-2]) * result.shape[-1])
        return 2 * result.size * keys
    # Beside the second operand there may be scales, a bias, and a residual of the result's own shape.
    right = max(others, key=lambda each: (each.shape != result.shape or len(others) == 1, each.size))
    depth = right.shape[-2] if right.shape[1:] and math.prod(right.shape[:-2]) == 1 else 0  # Of one matrix.
    fed = [e.size for e in kernel.inputs if e is not right and depth in (e.size, *e.shape[-1:])]
    if depth and fed:  # Each row meets all of it. A generated kernel may hold a lone row as a column.
        return min(fed) // depth * right.size
    if len(right.shape) > 2 and (right in kernel.constants or len(right.shape) > 3):
        for side in (result, left):  # A transposed convolution's weight starts with its input channels.
            if side.shape[1:2] == right.shape[:1]:
                return side.size * right.size / right.shape[0]
    return math.sqrt(left.size * right.size * result.size / max(math.prod(right.shape[:-2]), 1))


def _bytes(kernel: Kernel) -> float:
    """A lookup reads only the rows that it needs of its table."""
    most = math.inf if kernel.kind == "product" else max(each.size for each in kernel.outputs)
    constants = sum(each.bytes * min(most / max(each.size, 1), 1) for each in kernel.constants)
    return constants + sum(each.bytes for each in (*kernel.inputs, *kernel.outputs))
