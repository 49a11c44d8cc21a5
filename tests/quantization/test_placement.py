import numpy as np
import pytest

from calibrant.errors import SpecError
from calibrant_workers.quantization.grids import INT8
from calibrant_workers.quantization.placement import Edge, place
from calibrant_workers.quantization.qdq import activation_scales
from tests.support.models import normal, parse_model
from tests.support.quantizing import attention_model, normalized, residual_model


def test_a_residual_add_reads_the_pair_of_its_skip_input():
    placement = place(normalized(residual_model()))
    assert placement.tensors == ["x", "r0", "r1", "flat"]
    assert [edge for edge in placement.edges if edge.node == "sum_node"] == [Edge("sum_node", 1, "r0")]


@pytest.mark.parametrize(("kept", "skips"), [([], ["short"]), (["short"], []), (["long"], [])])
def test_of_two_convolutions_into_one_add_the_shallower_is_the_skip_unless_one_is_float(kept, skips):
    graph = """g (float[N,16,8,8] x) => (float[N,16,8,8] y) {
        short = Conv(x, a)  hidden = Conv(x, b)  long = Conv(hidden, c)
        sum = Add(short, long)  y = Relu(sum) }"""
    model = parse_model(graph, **{name: normal(16, 16, 1, 1, seed=ord(name)) for name in "abc"})
    edges = [edge for edge in place(normalized(model), kept).edges if edge.node == "sum_node"]
    assert edges == [Edge("sum_node", 0, name) for name in skips]


def test_a_transformer_has_only_its_weighted_products_quantized():
    placement = place(normalized(attention_model()))
    assert {edge.node for edge in placement.edges} == {
        f"{name}_node" for name in ("q", "k", "v", "projected", "up", "down")
    }
    assert placement.tensors == ["n", "context", "stream", "active"]


def test_quantized_inputs_of_a_concat_share_a_scale_with_its_output():
    graph = """g (float[N,16,8,8] x) => (float[N,16,8,8] y) {
        new = Conv(x, a)  both = Concat<axis=1>(x, new)  y = Conv(both, b) }"""
    placement = place(normalized(parse_model(graph, a=normal(16, 16, 1, 1), b=normal(16, 32, 1, 1))))
    assert activation_scales(placement, {"x": 127, "both": 254}, INT8) == {"x": 2, "both": 2}


@pytest.mark.parametrize(("hidden", "quantized"), [(64, ["h_node"]), (4, ["h_node", "y_node"])])
def test_a_narrow_layer_stays_float_unless_the_model_is_narrow_throughout(hidden, quantized):
    graph = "g (float[N,64] x) => (float[N,2] y) { h = MatMul(x, a)  y = MatMul(h, b) }"
    placement = place(normalized(parse_model(graph, a=normal(64, hidden), b=normal(hidden, 2))))
    assert [layer.name for layer in placement.layers] == quantized
    assert all("under 16" in reason for reason in placement.float_layers.values())


@pytest.mark.parametrize("pattern", ["c1_node", "c1", "?1_*"])
def test_keep_float_matches_node_and_output_names(pattern):
    placement = place(normalized(residual_model()), [pattern])
    assert list(placement.float_layers) == ["c1_node"]
    assert all(fact in placement.float_layers["c1_node"] for fact in ("keep_float", f'"{pattern}"'))


def test_a_keep_float_pattern_that_matches_nothing_names_the_nearest_layers():
    with pytest.raises(SpecError, match=r'"\*c1_nod".*c1_node') as raised:
        place(normalized(residual_model()), ["c0_node", "*c1_nod"])
    assert raised.value.code == "keep_float_unmatched"


def test_a_weight_that_is_not_finite_stays_float():
    graph = "g (float[N,16] x) => (float[N,16] y) { y = MatMul(x, w) }"
    placement = place(normalized(parse_model(graph, w=np.full((16, 16), np.inf, np.float32))))
    assert list(placement.float_layers) == ["y_node"]
    assert all(fact in placement.float_layers["y_node"] for fact in ("weight", "infinity"))
