"""What an engine is made of, by its builder's own account: TensorRT-RTX's log, or the engine inspector."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

# Each type's names in either account, and its bytes.
_TYPES = {
    "int4": (r"\bint4", 0.5),
    "int8": (r"\bint8", 1),
    "uint8": (r"\buint8|^unknown format$", 1),  # TensorRT 8.6 has no name for it.
    "fp8": (r"\bfp8", 1),
    "bool": (r"\bbool", 1),
    "bf16": (r"\b(bf16|bfloat16)", 2),
    "fp16": (r"\b(fp16|half)", 2),
    "fp32": (r"\b(fp32|float)\b", 4),
    "int32": (r"\bint32", 4),
    "fp64": (r"\bdouble", 8),
    "int64": (r"\bint64", 8),
}
EIGHT_BIT = ("int8", "fp8")
LOG_MARK = "LayerType: "
_LOG_LINE = re.compile(
    r"Name: (.*?), LayerType: (\w+), Inputs: (.*?), (?:Constants: (.*?), )?Outputs: (.*?), TacticName: (.*)"
)
_LOG_TENSOR = re.compile(r"Dimensions: \[([-\d,]*)\].*?Datatype: ([^,}]+)")
_ONNX_LAYER = re.compile(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f]|\[ONNX|\s*$)")
_PRODUCT = re.compile(r"gemm|correlation|fusion|conv|matrixmultiply", re.IGNORECASE)


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> float:
        return self.size * _TYPES[self.dtype][1]


@dataclass(frozen=True)
class Kernel:
    kind: Literal["product", "attention", "opaque", "other"]  # An opaque layer hides its kernels.
    inputs: list[Tensor]
    constants: list[Tensor]
    outputs: list[Tensor]
    layers: list[str]  # The ONNX nodes that it computes.

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.inputs, *self.constants, *self.outputs]

    @property
    def dtype(self) -> str:
        """That of its largest input, or of a product's INT4 weight."""
        if self.kind == "product" and any(each.dtype == "int4" for each in self.tensors):
            return "int4"
        return max(
            self.inputs or self.tensors, key=lambda each: (abs(each.size), each.dtype in EIGHT_BIT)
        ).dtype

    @property
    def is_eight_bit(self) -> bool:
        """A residual that is added in FP16 may be larger than the operands."""
        return self.kind in ("product", "attention") and any(each.dtype in EIGHT_BIT for each in self.inputs)

    def is_in(self, precision: str) -> bool:
        """Whether it multiplies in that quantized precision."""
        return self.dtype == "int4" if precision == "int4" else self.is_eight_bit


def type_named(words: str) -> str | None:
    """The narrowest that the words name."""
    return next((name for name, (pattern, _) in _TYPES.items() if re.search(pattern, words.lower())), None)


def from_log(lines: Iterable[str]) -> list[Kernel] | None:
    """None unless every kernel's line can be read."""

    def tensors(text: str | None) -> list[tuple[Any, str]]:
        found = _LOG_TENSOR.findall(text or "")
        if len(found) != (text or "").count("{ Name: "):
            raise ValueError(text)
        return [(filter(None, sizes.split(",")), dtype) for sizes, dtype in found]

    def kernel(line: str) -> Kernel:
        if (found := _LOG_LINE.match(line)) is None:
            raise ValueError(line)
        return _kernel(found[1], found[2], found[6], *map(tensors, found.group(3, 4, 5)))

    try:
        return _running(list(map(kernel, lines)))
    except ValueError:
        return None


def from_inspector(text: str) -> list[Kernel] | None:
    """None unless every layer can be read. Their names come from the model, and are not always escaped."""

    def kernel(layer: dict[str, Any]) -> Kernel:
        inputs, constants, outputs = (
            [
                (each["Dimensions"], each.get("Datatype") or each["Format/Datatype"])
                for each in layer.get(key, ())
            ]
            for key in ("Inputs", "Constants", "Outputs")
        )
        for part in ("", "Conv"):  # The second is a convolution with its pooling.
            if (weights := layer.get(f"{part}Weights", {})).get("Count") and (
                maps := layer.get(f"{part}OutMaps")
            ):
                constants.append(([maps, weights["Count"] // maps, 1], weights["Type"]))
        kind = layer["LayerType"]
        outputs *= kind not in ("Constant", "NoOp")
        return _kernel(layer["Name"], kind, layer.get("Metadata", ""), inputs, constants, outputs)

    try:
        layers = json.loads(text, strict=False)["Layers"]
        return _running([kernel(each) for each in layers if not re.search(r"\[profile \d+\]", each["Name"])])
    except (ValueError, KeyError, TypeError):
        return None


def _kernel(name: str, layer_type: str, metadata: str, *groups: list[tuple[Any, str]]) -> Kernel:
    def tensor(sizes: Iterable[Any], words: str) -> Tensor:
        if (dtype := type_named(words)) is None:
            raise ValueError(words)
        return Tensor(tuple(map(int, sizes)), dtype)

    inputs, constants, outputs = ([tensor(*each) for each in group] for group in groups)
    is_product = bool(_PRODUCT.search(layer_type))
    is_attention = not is_product and "mha" in name.partition("/")[0]
    plain = "opaque" if layer_type == "Myelin" else "other"
    kind: Any = "product" if is_product else "attention" if is_attention else plain
    return Kernel(kind, inputs, constants, outputs, _ONNX_LAYER.findall(metadata))


def _running(listed: list[Kernel]) -> list[Kernel] | None:
    """What has no output only orders the streams, or computes shapes on the host."""
    return [kernel for kernel in listed if kernel.outputs] or None


def is_whole(kernels: list[Kernel]) -> bool:
    return all(kernel.kind != "opaque" for kernel in kernels)


def has_sizes(kernels: list[Kernel]) -> bool:
    """Not where a shape depends on the data, as after NMS."""
    sizes = (size for kernel in kernels for tensor in kernel.tensors for size in tensor.shape)
    return is_whole(kernels) and all(size >= 0 for size in sizes)


def summary(kernels: list[Kernel] | None) -> dict[str, Any] | str:
    if kernels is None or not is_whole(kernels):
        return "unknown"
    moved = sum(tensor.bytes for kernel in kernels for tensor in kernel.tensors)
    return {
        "total": len(kernels),
        "products": dict(Counter(each.dtype for each in kernels if each.kind == "product").most_common()),
        "attention": dict(Counter(each.dtype for each in kernels if each.kind == "attention").most_common()),
        "other": sum(each.kind == "other" for each in kernels),
        "mib_moved": round(moved / 2**20) if has_sizes(kernels) else None,
    }


def not_quantized(layers: list[str], kernels: list[Kernel], precision: str) -> list[str]:
    """Those of these layers that the account shows to run in float."""
    narrow = {name for kernel in kernels if kernel.is_in(precision) for name in kernel.layers}
    if is_whole(kernels) and not any(kernel.is_in(precision) for kernel in kernels):
        return layers
    wide = {name for kernel in kernels if kernel.kind != "opaque" for name in kernel.layers} - narrow
    return [name for name in layers if name in wide]
