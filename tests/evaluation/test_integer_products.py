"""On the CPU, products of INT8 codes are taken as integers, and give what their floats give."""

import numpy as np
import onnx_ir as ir
import pytest

from calibrant.system.settings import Settings
from calibrant_workers.evaluation.simulation import simulated
from calibrant_workers.graph.rewrites.shapes import infer_shapes
from calibrant_workers.inference.session import open_session
from tests.support.models import normal, parse_model

CPU = Settings(device="cpu")
STRIDED = "Conv<strides=[2,1], pads=[1,2,0,1], dilations=[1,2]>(a, b, bias)"


@pytest.mark.parametrize(
    ("product", "shape", "weight", "axis", "zero", "is_rewritten"),
    [
        ("MatMul(a, b)", (3, 5, 64), (64, 8), 1, 0, True),
        ("MatMul(a, b)", (0, 64), (64, 8), -1, 0, True),
        ("MatMul(a, b)", (64,), (64, 8), None, 0, True),
        (STRIDED, (2, 16, 7, 9), (8, 16, 3, 3), 0, 0, True),
        ('Conv<auto_pad="SAME_LOWER">(a, b)', (2, 16, 9), (8, 16, 4), None, 0, True),
        ("Conv(a, b, bias)", (1, 4, 3, 4, 5), (8, 4, 1, 2, 3), -5, 0, True),
        ("Conv<group=2>(a, b)", (2, 16, 9), (8, 8, 3), 0, 0, False),
        ("Conv(a, b)", (2, 8, 9), (8, 8, 3), 1, 0, False),
        ("MatMul(a, b)", (3, 8), (8, 8), 0, 0, False),
        ("MatMul(a, b)", (2, 3, 64), (2, 64, 8), 2, 0, False),
        ("MatMul(a, b)", (3, 64), (64, 8), 1, 5, False),
    ],
)
def test_the_result_is_that_of_the_floats(tmp_path, product, shape, weight, axis, zero, is_rewritten):
    rank = len(shape)
    graph = f"""g (float[{",".join(map(str, shape))}] x) => (float[{",".join("?" * rank)}] y) {{
        q = QuantizeLinear(x, step, zero)  a = DequantizeLinear(q, step, zero)
        b = DequantizeLinear<axis={axis or 0}>(codes, scales)  y = {product} }}"""
    # Codes at both ends of the range, where a kernel that adds pairs in 16 bits saturates.
    codes, x = np.int8(np.clip(normal(*weight, scale=200), -127, 127)), normal(*shape, seed=1, scale=100)
    scales = np.float32(0.25 if axis is None else 2.0 ** -np.arange(8))
    constants = {"step": np.float32(0.5), "zero": np.int8(zero), "bias": np.arange(8, dtype="f")}
    model = parse_model(graph, 19, codes=codes, scales=scales, **constants)
    infer_shapes(loaded := ir.from_proto(model))
    integral = ir.to_proto(simulated(loaded, CPU))

    expected, actual = (
        open_session(each.SerializeToString(), CPU).run(None, {"x": x})[0] for each in (model, integral)
    )
    np.testing.assert_array_equal(actual, expected, strict=True)
    ops = {node.op_type for node in integral.graph.node}
    assert ops.isdisjoint({"MatMul", "Conv", "DequantizeLinear"}) == is_rewritten
