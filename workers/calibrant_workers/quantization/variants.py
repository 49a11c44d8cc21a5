"""What each kind of builder wants of a graph.

TensorRT-RTX's rules are from its own kernel lists, and classic TensorRT's from its manual.
"""

from dataclasses import dataclass

import onnx_ir as ir

from calibrant.hardware.targets import Precision, Runtime, version_numbers
from calibrant_workers.quantization.layers import CONVOLUTIONS, MATRIX_PRODUCTS, Layer
from calibrant_workers.quantization.rewriter import is_constant

_PACKED_CHANNELS = 4


@dataclass(frozen=True)
class Variant:
    name: str  # It ends the graph's file name.
    runtime: Runtime
    fuses_attention: bool = True
    has_convolutions: bool = True  # In 8 bits.
    has_scaled_products: bool = True  # With a scale for each channel of a matrix.

    def scales_after(self, layer: Layer, node: ir.Node) -> bool:
        """Whether its weight gets one scale, and those of its channels go after the product."""
        if self.runtime == "tensorrt":
            return layer.op in MATRIX_PRODUCTS and not self.has_scaled_products
        # Otherwise a convolution writes FP32, and a product that is split, such as QKV, may run in FP16.
        return layer.op == "Conv" or _is_split(node.outputs[0])

    def float_reason(self, layer: Layer) -> str | None:
        """Why a pair on this layer would only add conversions."""
        if self.runtime == "tensorrt" or layer.op not in CONVOLUTIONS:
            return None
        if not self.has_convolutions:
            return "TensorRT-RTX has no INT8 convolution for sm75"
        if layer.op == "ConvTranspose":
            return "TensorRT-RTX has no 8-bit transposed convolution"
        if layer.groups > 1 and layer.input_channels // layer.groups < _PACKED_CHANNELS:
            return "TensorRT-RTX pads a depthwise convolution's 8-bit input to more bytes than FP16 takes"
        return None


def without_attention(name: str) -> str:
    """The name of the variant to fall back on, where the builder does not fuse attention after all."""
    return f"{name}-fp16-attention"


def _is_split(value: ir.Value) -> bool:
    readers = [node for node in value.consumers() if node.op_type != "Shape"]
    if len(readers) != 1:
        return len(readers) > 1 and all(node.op_type in ("Gather", "Slice") for node in readers)
    (node,) = readers
    adds_bias = node.op_type == "Add" and any(map(is_constant, node.inputs))
    moves = node.op_type in ("Reshape", "Squeeze", "Transpose", "Unsqueeze")
    return node.op_type == "Split" or ((adds_bias or moves) and _is_split(node.outputs[0]))


def variant_for(runtime: Runtime, capability: int, version: str | None, precision: Precision) -> Variant:
    if runtime == "tensorrt-rtx":
        if capability == 75:
            return Variant("rtx-sm75", runtime, has_convolutions=False)
        return Variant("rtx", runtime)
    if precision == "fp8" and (10, 0) < version_numbers(version or "")[:2] < (10, 6):
        return Variant("tensorrt-10.4", runtime, fuses_attention=False, has_scaled_products=False)
    if precision == "int8" and (capability == 70 or 100 <= capability < 120):
        return Variant(f"tensorrt-sm{capability}", runtime, fuses_attention=False)
    return Variant("tensorrt", runtime)
