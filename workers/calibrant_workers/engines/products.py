"""Completing a builder's account from the graph, through the ONNX nodes that each kernel names."""

from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from calibrant_workers.engines.kernels import Kernel, Tensor, type_named
from calibrant_workers.graph.tensors import is_op
from calibrant_workers.quantization.layers import CONVOLUTIONS, MATRIX_PRODUCTS
from calibrant_workers.quantization.rewriter import input_of, is_constant, name_of

_UNKNOWN_SIZES = (-1,)


class Product(NamedTuple):
    dtype: str  # What the graph multiplies in, or that of an INT4 weight.
    weight: Tensor | None


def products_of(model: ir.Model) -> dict[str, Product]:
    def product(node: ir.Node) -> Product:
        operands = [_before_pair(input_of(node, index)) for index in (0, 1)]
        constants = ((each.const_value, _type_of(each)) for each in operands if is_constant(each))
        weight = next((Tensor((*each.shape.numpy(),), dtype) for each, dtype in constants if each), None)
        return Product("int4" if weight and weight.dtype == "int4" else _type_of(operands[0]), weight)

    nodes = (node for node in model.graph.all_nodes() if is_op(node, *CONVOLUTIONS, *MATRIX_PRODUCTS))
    return {name_of(node): product(node) for node in nodes}


def _before_pair(value: ir.Value) -> ir.Value:
    node = value.producer()
    return input_of(node, 0) if node and is_op(node, "DequantizeLinear") else value


def _type_of(value: ir.Value) -> str:
    name = value.dtype.name if value.dtype else ""
    return "fp8" if "FLOAT8" in name else "fp16" if name == "FLOAT16" else type_named(name) or "fp32"


def completed(kernels: list[Kernel] | None, products: dict[str, Product]) -> list[Kernel] | None:
    """An opaque layer stays so unless every product of the graph is accounted for."""
    if kernels is None:
        return None
    listed = {name for each in kernels if each.kind in ("product", "attention") for name in each.layers}
    missing = {name: each for name, each in products.items() if name not in listed}
    named = {name for each in kernels for name in each.layers}
    found = []
    for kernel in kernels:
        own = [name for name in dict.fromkeys(kernel.layers) if name in missing]
        if kernel.kind == "opaque" and named >= products.keys():
            inside = [(name, Tensor(_UNKNOWN_SIZES, missing.pop(name).dtype)) for name in own]
            found += [Kernel("product", [tensor], [], [tensor], [name]) for name, tensor in inside]
            kernel = Kernel("other", [], [], [Tensor(_UNKNOWN_SIZES, kernel.dtype)], [])
        elif kernel.kind == "other" and own:  # A generated kernel, as for a small Gemm.
            missing = {name: each for name, each in missing.items() if name not in own}
            kernel = replace(kernel, kind="product")
        found.append(_with_weights(kernel, products))
    return found


def _with_weights(kernel: Kernel, products: dict[str, Product]) -> Kernel:
    weights = [weight for name in kernel.layers if name in products and (weight := products[name].weight)]
    sizes = {each.size for each in kernel.inputs}
    if kernel.kind != "product" or kernel.constants or not weights or weights[0].size in sizes:
        return kernel
    return replace(kernel, constants=weights[:1])
