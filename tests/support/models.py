"""Tiny models and shards."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import numpy_helper


def parse_model(graph, opset=17, **weights):
    """Build a model from ONNX's text syntax, with keyword arguments as its initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]>\n{graph}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items())
    for node in model.graph.node:
        node.name = node.name or f"{node.output[0]}_node"
    return model


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def conv_model(seed=0, opset=17, **weights):
    """x[N,16,8,8] -> Conv -> Relu -> Conv."""
    defaults = {
        "w1": normal(16, 16, 3, 3, seed=seed + 1, scale=0.1),
        "b1": normal(16, seed=seed + 2, scale=0.1),
        "w2": normal(16, 16, 3, 3, seed=seed + 3, scale=0.1),
    }
    graph = """
        conv (float[N,16,8,8] x) => (float[N,16,8,8] y) {
            c1 = Conv<pads=[1,1,1,1]>(x, w1, b1)
            r1 = Relu(c1)
            y = Conv<pads=[1,1,1,1]>(r1, w2)
        }"""
    return parse_model(graph, opset, **defaults | weights)


def default_weight_model(location):
    """y = x - w, where w is a function's default attribute, and its four floats are in a side file."""
    model = parse_model("""
        net (float[1,4] x) => (float[1,4] y) {
            w = own.weight()
            negative = Neg(w)
            y = Add(x, negative)
        }
        <domain: "own", opset_import: ["": 17]>
        weight <given: tensor = float[4] {0, 0, 0, 0}> () => (w) {
            w = Constant<value: tensor = @given>()
        }""")
    model.opset_import.add(domain="own", version=1)
    tensor = model.functions[0].attribute_proto[0].t
    tensor.ClearField("float_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    return model


def write_model(model, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def write_conv_shards(folder, shards=4, samples=8, seed=100):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(shards):
        np.savez(folder / f"{number:03d}.npz", x=normal(samples, 16, 8, 8, seed=seed + number))
    return folder


def run_model(model, **feeds):
    """Run a model, or the file of one, as written: Q/DQ pairs are not fused into integer kernels."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"]).run(None, feeds)


def sqnr_db(expected, actual):
    expected, actual = np.float64(expected), np.float64(actual)
    return 10 * np.log10(np.square(expected).sum() / max(np.square(expected - actual).sum(), 1e-30))


def conv_profile(low, high, *rest):
    rest = rest or (16, 8, 8)
    return {"x": {"min": [low, *rest], "opt": [high, *rest], "max": [high, *rest]}}
