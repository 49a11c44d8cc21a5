"""The float model's probes."""

import numpy as np
import onnx
import onnx_ir as ir

from calibrant.system.settings import Settings
from calibrant_workers.evaluation.probing import Probe
from tests.support.models import parse_model


def test_a_late_pool_is_probed_in_its_turn_so_that_no_activation_waits(tmp_path):
    graph = """g (float[N, 2, H, W] x) => (float[N, 2, A, B] y) {
        a = Neg(x)  b = Exp(a)  c = AveragePool<kernel_shape=[3, 3]>(b)  y = Abs(c) }"""
    model = ir.from_proto(onnx.shape_inference.infer_shapes(parse_model(graph)))
    probe = Probe(model, Settings(device="cpu"), tmp_path)

    probed = ir.load(tmp_path / "probe.onnx").graph
    watched = [each.producer().inputs[0].name for each in probed.outputs[1:]]
    assert "".join(watched) == "yyccbbbaaxx"  # ONNX Runtime starts from the last.
    assert [probe.can_run({"x": np.ones((1, 2, side, side), "f")}) for side in (2, 3)] == [False, True]
