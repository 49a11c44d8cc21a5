"""An inspector's account, completed from the graph or else called unknown."""

import json
from pathlib import Path

import onnx_ir as ir
import pytest

from calibrant_workers.engines.kernels import from_inspector, not_quantized, summary
from calibrant_workers.engines.products import completed, products_of
from calibrant_workers.engines.roofline import card_for, estimate_seconds, multiply_adds, quantized_share
from calibrant_workers.graph.normalize import normalize
from tests.support.classic.inspected import FP16, FP32, INT8, INT32, layer
from tests.support.lowering_cases import ASSERTED
from tests.support.models import conv_model

MAPS = (4, 32, 8, 8)


@pytest.fixture(scope="module")
def products():
    """a and c are INT8, and d is FP16."""
    model = ASSERTED["an INT8 convolution whose residual sum stays float"]
    return products_of(normalize(ir.from_proto(model)))


def account(products, *layers):
    return completed(from_inspector(json.dumps({"Layers": layers})), products)


def test_an_opaque_layer_that_names_no_node_makes_everything_unknown(products):
    kernels = account(
        products,
        layer("Myelin", [], [((64, 64), INT32)], [((64, 64, 384), "Row major linear FP16 format")]),
        layer("Reformat", [], [((64, 64, 384), FP16)], [((64, 64, 384), FP32)]),
    )
    assert (summary(kernels), quantized_share(kernels, "int8")) == ("unknown", None)
    assert estimate_seconds(kernels, card_for("t4")) is None
    assert not_quantized(["a_node", "c_node"], kernels, "int8") == []


def test_an_opaque_layer_that_names_its_nodes_gives_their_count_and_no_bytes(products):
    found = summary(account(products, layer("Myelin", list(products), [(MAPS, FP32)], [(MAPS, FP32)])))
    assert (found["products"], found["mib_moved"]) == ({"int8": 2, "fp16": 1}, None)


def test_products_without_weights_or_in_a_generated_kernel_are_counted(products):
    own = {"ConvOutMaps": 32, "ConvWeights": {"Type": "Int8", "Count": 1024}}
    kernels = account(
        products,
        layer("CaskConvActPool", ["a_node", "r_node"], [(MAPS, INT8)], [(MAPS, INT8)], **own),
        layer("CaskGemmConvolution", ["c_node"], [(MAPS, INT8)], [(MAPS, FP16)]),
        layer("kgen", ["d_node", "end_node"], [(MAPS, FP16)], [(MAPS, FP16)]),
    )
    assert summary(kernels)["products"] == {"int8": 2, "fp16": 1}
    assert list(map(multiply_adds, kernels)) == [4 * 64 * 32 * 32] * 3
    assert quantized_share(kernels, "int8") == pytest.approx(2 / 3)


def test_a_real_engine_with_two_profiles_and_a_uint8_input_is_counted():
    """Recorded on an H200. The input's Cast is an opaque layer, and its type has no name."""
    text = (Path(__file__).parents[1] / "fixtures/inspector-8.6.json").read_text()
    found = summary(completed(from_inspector(text), products_of(normalize(ir.from_proto(conv_model())))))
    assert (found["total"], found["products"]) == (4, {"int8": 2})
