"""What TensorRT will refuse in a normalised graph, found without TensorRT and named by node."""

from collections.abc import Iterator

import onnx_ir as ir

from calibrant.hardware.targets import Runtime
from calibrant.record import Record
from calibrant_workers.graph.interface import float_shape_inputs
from calibrant_workers.graph.plugins import is_onnx_runtimes
from calibrant_workers.graph.rewrites.eight_bit import EIGHT_BIT, is_quantized
from calibrant_workers.graph.tensors import is_foreign, is_op

INTEGER_OPS = frozenset(
    {"ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul"}
)
UNSUPPORTED_OPS = frozenset({
    "AffineGrid", "Bernoulli", "BitCast", "BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor",
    "CenterCropPad", "Col2Im", "Compress", "ConcatFromSequence", "CumProd", "DFT", "Det", "Expm1", "GeGLU",
    "ImageDecoder", "Log1p", "LogCumSumExp", "MaxRoiPool", "MaxUnpool", "MelWeightMatrix", "Multinomial",
    "NegativeLogLikelihoodLoss", "Optional", "OptionalGetElement", "OptionalHasElement", "RegexFullMatch",
    "SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert", "SequenceLength",
    "SequenceMap", "SoftmaxCrossEntropyLoss", "SplitToSequence", "StringConcat", "StringNormalizer",
    "StringSplit", "SwiGLU", "TfIdfVectorizer", "Unique",
})  # fmt: skip
_CLASSIC_ONLY_OPS = frozenset({"DeformConv", "NonMaxSuppression", "NonZero", "RoiAlign"})
# The only values that TensorRT-RTX's parser takes for these attributes.
_RTX_ATTRIBUTES: dict[str, dict[str, set[object]]] = {
    "Attention": {"softcap": {0}},
    "AveragePool": {"dilations": {1}},
    "BatchNormalization": {"training_mode": {0}},
    "LpPool": {"dilations": {1}, "p": {1, 2}},
    "MaxPool": {"dilations": {1}},
    "Resize": {
        "antialias": {0},
        "keep_aspect_ratio_policy": {"stretch"},
        "coordinate_transformation_mode": {
            *("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn")
        },
    },
    "ScatterElements": {"reduction": {"none"}},
    "ScatterND": {"reduction": {"none"}},
}
_RTX_ONE_OUTPUT_OPS = frozenset({"Attention", "LayerNormalization", "MaxPool"})
_UNSUPPORTED_TYPES = frozenset(
    ir.DataType[name] for name in ("INT16", "UINT16", "UINT32", "UINT64", "STRING", "COMPLEX64", "COMPLEX128")
)
_REQUANTIZE = "start from the float model, or quantize it as symmetric INT8 in Q/DQ form"


class Refusal(Record):
    node: str
    op: str
    reason: str
    runtime: Runtime | None = None  # The only runtime that refuses it.
    is_quantization: bool = False  # The model was quantized in a way that no job can use.
    needs_plugin: bool = False

    def __str__(self) -> str:
        return f'node "{self.node}" ({self.op}): {self.reason}' if self.node else f"the model: {self.reason}"


def find_refusals(model: ir.Model) -> list[Refusal]:
    """Return the first fault of each node."""
    sizing = float_shape_inputs(model)
    found = (next(_faults(node, sizing.get(node)), None) for node in model.graph.all_nodes())
    return [refusal for refusal in found if refusal]


def is_already_quantized(model: ir.Model) -> bool:
    """Whether a model has Q/DQ of its own. A DequantizeLinear on an input alone is only compact I/O."""
    return any(
        is_op(node, "DequantizeLinear") and (source.const_value is not None or is_quantized(source))
        for node in model.graph.all_nodes()
        for source in node.inputs[:1]
        if source is not None
    )


def _faults(node: ir.Node, float_input: str | None) -> Iterator[Refusal]:
    base = Refusal(node=node.name or "", op=node.op_type, reason="")

    def refusal(reason: str, **details: object) -> Refusal:
        return base.replace(reason=reason, **details)

    if node.op_type in INTEGER_OPS or node.op_type.startswith("QLinear"):
        yield refusal(f"TensorRT has no integer operators; {_REQUANTIZE}", is_quantization=True)
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        zero = node.inputs[2] if len(node.inputs) > 2 else None
        if zero is not None and (zero.const_value is None or zero.const_value.numpy().astype(float).any()):
            yield refusal(f"TensorRT takes only a zero point of 0; {_REQUANTIZE}", is_quantization=True)
        if ir.DataType.UINT8 in _types(node):
            yield refusal(
                f"classic TensorRT quantizes to INT8, not UINT8; {_REQUANTIZE}",
                runtime="tensorrt",
                is_quantization=True,
            )
    elif node.op_type.endswith("_TRT"):
        yield refusal(
            "only classic TensorRT ships this plugin; use `runtime: tensorrt`", runtime="tensorrt-rtx"
        )
    elif node.op_type.startswith("TRT_"):  # The parser's own additions to ONNX.
        return
    elif is_onnx_runtimes(node):
        yield refusal(
            "only ONNX Runtime has it, whose optimiser writes such nodes; use the unoptimised model",
            needs_plugin=True,
        )
    elif is_foreign(node):
        operator = f"{node.domain}.{node.op_type}".lstrip(".")
        yield refusal(
            f"{operator} is no standard operator; export without it, or name its plugin in builder.plugins",
            needs_plugin=True,
        )
    elif node.op_type in UNSUPPORTED_OPS or node.domain:
        yield refusal("TensorRT has no such operator; export the model without it", needs_plugin=True)
    elif _misuses_eight_bit(node):
        yield refusal(
            "it works on 8-bit integers, which TensorRT takes only as a model's inputs and outputs, and "
            "there is no exact rewrite; cast to float before it"
        )
    elif is_op(node, "MatMul", "Gemm") and any(dtype.is_integer() for dtype in _types(node)):
        yield refusal("TensorRT multiplies only matrices of floats; cast to float before it")
    if odd := sorted(dtype.name.lower() for dtype in _types(node) & _UNSUPPORTED_TYPES):
        yield refusal(f"TensorRT has no type {odd[0]}; use int32 or float32")
    if float_input:
        yield refusal(
            f'its shape depends on the float input "{float_input}"; export the model with that as a '
            "constant, or with an int64 input of sizes in its place"
        )
    if is_op(node, "GridSample") and node.attributes.get_string("mode") == "cubic":
        yield refusal(
            "older versions take opset 20's mode `cubic` for `nearest`; export at opset 19",
            runtime="tensorrt",
        )
    if node.op_type in _CLASSIC_ONLY_OPS:
        yield refusal("TensorRT-RTX cannot build it; use `runtime: tensorrt`", runtime="tensorrt-rtx")
    for form in _forms_that_rtx_lacks(node):
        yield refusal(
            f"TensorRT-RTX cannot build it with {form}; export it without that", runtime="tensorrt-rtx"
        )


def _forms_that_rtx_lacks(node: ir.Node) -> Iterator[str]:
    for name, allowed in _RTX_ATTRIBUTES.get(node.op_type, {}).items():
        value = node.attributes[name].value if name in node.attributes else ()
        if not allowed.issuperset(value if isinstance(value, list | tuple) else [value]):
            yield f"{name} = {value}"
    if node.op_type in _RTX_ONE_OUTPUT_OPS and len(node.outputs) > 1:
        yield "more than one output"


def _types(node: ir.Node) -> set[ir.DataType]:
    return {value.dtype for value in (*node.inputs, *node.outputs) if value is not None and value.dtype}


def _misuses_eight_bit(node: ir.Node) -> bool:
    if _types(node).isdisjoint(EIGHT_BIT) or any(map(is_quantized, node.inputs)):
        return False
    return not is_op(
        node, "Cast"
    )  # One that is left narrows an output, or feeds a node that is named itself.
