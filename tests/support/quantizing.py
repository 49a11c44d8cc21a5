"""Small networks with the faults of real ones, and ways to look into a quantized graph."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from calibrant_workers.graph.normalize import normalize
from tests.support.models import normal, parse_model

WIDTH = 32


def normalized(model):
    return normalize(ir.from_proto(model))


def write_shards(folder, make, shards=4):
    """`make(seed)` returns one shard's arrays."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(shards):
        np.savez(folder / f"{number:03d}.npz", **make(number + 1000 * len(folder.name)))
    return folder


def uneven(count, seed, spread=30):
    """Gains of which a few are far louder than the rest."""
    gains = np.ones(count, np.float32)
    gains[np.random.default_rng(seed).choice(count, 2, replace=False)] = spread
    return gains


def residual_model():
    graph = """
        residual (float[N,16,8,8] x) => (float[N,24] y) {
            c0 = Conv<pads=[1,1,1,1]>(x, w0, b0)
            r0 = Relu(c0)
            c1 = Conv<pads=[1,1,1,1], group=2>(r0, w1)
            r1 = Relu(c1)
            c2 = Conv<pads=[1,1,1,1]>(r1, w2)
            sum = Add(c2, r0)
            r2 = Relu(sum)
            pooled = GlobalAveragePool(r2)
            flat = Flatten(pooled)
            y = Gemm<transB=1>(flat, w3, b3)
        }"""
    gains = uneven(32, 1)
    return parse_model(
        graph,
        w0=normal(32, 16, 3, 3, seed=1, scale=0.1),
        b0=normal(32, seed=2, scale=0.1),
        w1=normal(32, 16, 3, 3, seed=3, scale=0.1) * gains[:, None, None, None],
        w2=normal(32, 32, 3, 3, seed=4, scale=0.1) / gains[:, None, None],
        w3=normal(24, 32, seed=5),
        b3=normal(24, seed=6),
    )


def pictures(seed):
    return {"x": normal(16, 16, 8, 8, seed=seed)}


def attention_model(masked=-np.inf):
    """One transformer block whose LayerNorm has loud channels. `keep` is 1 at real tokens."""
    graph = """
        block (float[N,T,32] x, int64[N,T] keep) => (float[N,T,32] y) {
            n = LayerNormalization(x, gamma, beta)
            q = MatMul(n, wq)
            k = MatMul(n, wk)
            v = MatMul(n, wv)
            q4 = Reshape(q, heads)
            k4 = Reshape(k, heads)
            v4 = Reshape(v, heads)
            qh = Transpose<perm=[0,2,1,3]>(q4)
            kh = Transpose<perm=[0,2,3,1]>(k4)
            vh = Transpose<perm=[0,2,1,3]>(v4)
            scores = MatMul(qh, kh)
            kept = Cast<to=9>(keep)
            wide = Unsqueeze(kept, axes)
            mask = Where(wide, zero, masked)
            masked_scores = Add(scores, mask)
            weights = Softmax(masked_scores)
            mixed = MatMul(weights, vh)
            back = Transpose<perm=[0,2,1,3]>(mixed)
            context = Reshape(back, merged)
            projected = MatMul(context, wo)
            stream = Add(projected, x)
            up = MatMul(stream, w1)
            active = Softplus(up)
            down = MatMul(active, w2)
            y = Add(down, b2)
        }"""
    gains = uneven(WIDTH, 2)
    weights = {
        name: normal(WIDTH, WIDTH, seed=n, scale=0.1)
        for n, name in enumerate(["wq", "wk", "wv", "wo", "w1", "w2"])
    }
    weights |= {name: weights[name] / gains[:, None] for name in ("wq", "wk", "wv")}
    return parse_model(
        graph,
        gamma=gains,
        beta=normal(WIDTH, seed=9, scale=0.1),
        b2=normal(WIDTH, seed=10, scale=0.1),
        heads=np.int64([0, 0, 4, 8]),
        merged=np.int64([0, 0, WIDTH]),
        axes=np.int64([1, 2]),
        zero=np.float32(0),
        masked=np.float32(masked),
        **weights,
    )


def sentences(seed, least=2):
    rng = np.random.default_rng(seed)
    tokens = int(rng.integers(6, 12))
    keep = np.arange(tokens) < rng.integers(least, tokens + 1, (16, 1))
    return {"x": normal(16, tokens, WIDTH, seed=seed), "keep": keep.astype(np.int64)}


class Inspected:
    def __init__(self, path):
        onnx.checker.check_model(path, full_check=True)
        graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
        self.nodes = {node.name: node for node in graph.node}
        self.producers = {name: node for node in graph.node for name in node.output}
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        values = (*graph.input, *graph.value_info, *graph.output)
        self.types = {
            value.name: onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            for value in values
        }

    def of_type(self, op):
        return [node for node in self.nodes.values() if node.op_type == op]

    def reads_quantized(self, node):
        """For each of a node's inputs, whether a DequantizeLinear gives it."""
        return [
            name in self.producers and self.producers[name].op_type == "DequantizeLinear"
            for name in self.nodes[node].input
        ]

    @property
    def scales(self):
        pairs = self.of_type("QuantizeLinear") + self.of_type("DequantizeLinear")
        return np.concatenate([self.constants[node.input[1]].astype(np.float64).ravel() for node in pairs])
