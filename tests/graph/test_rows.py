"""Whether a model computes across an input's first axis."""

import onnx_ir as ir
import pytest

from calibrant_workers.graph.rows import inputs_with_mixed_rows
from tests.support.models import normal, parse_model

GRU = "GRU<hidden_size=4>"


@pytest.mark.parametrize(
    ("inputs", "body", "mixed"),
    [
        ("float[a,b,4] x", f"y = {GRU}(x, gates, gates)", True),
        ("float[a,b,4] x", f"t = Transpose<perm=[1,0,2]>(x) y = {GRU}(t, gates, gates)", False),
        ("float[4,?] x", "u = Unsqueeze(x, zero) y = Conv(u, kernel)", True),
        ("float[?,4,9] x", "y = Conv(x, kernel)", False),
        ("float[a,4] x", "t = Transpose(x) s = MatMul(x, t) y = Softmax(s)", True),
        ("float[a,4] x", "s = MatMul(x, w) y = Softmax(s)", False),
        ("float[4,a] x", "y = Gemm<transA=1>(x, w)", True),
        ("float[4,4] x", "y = Gemm<transB=1>(x, w)", False),
        ("float[nodes,4] x, int64[edges] i", "y = Gather(x, i)", True),
        ("float[a,4] x, int64[a] i", "y = Gather(x, i)", False),
    ],
)
def test_the_first_axis_is_followed_through_the_graph(inputs, body, mixed):
    weights = {"gates": normal(1, 12, 4), "kernel": normal(4, 4, 3), "w": normal(4, 4), "zero": [0]}
    model = ir.from_proto(parse_model(f"g ({inputs}) => (float[] y) {{ {body} }}", **weights))
    assert inputs_with_mixed_rows(model) == ({"x"} if mixed else set())
