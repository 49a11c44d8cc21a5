"""Small graphs that TensorRT 8.6 misreads, refuses or aborts on as they are written."""

import re

import numpy as np

from tests.support.models import normal, parse_model

X = {"x": normal(3, 10, 4, 6)}


def _case(body, opset=19, output="float[A,B,C,D] y", **constants):
    return parse_model(f"g (float[N,10,4,6] x) => ({output}) {{ {body} }}", opset, **constants)


RESPELT = {
    "axes as an input": _case("y = ReduceMean(x, axes)", axes=np.int64([-1, 1])),
    "an uneven split": _case("a, b, c = Split<axis=1, num_outputs=3>(x)  y = Concat<axis=1>(c, a, b)"),
    "a part of a shape": _case(
        "s = Shape<start=-2>(x)  to = Concat<axis=0>(lead, s)  y = Reshape(x, to)", lead=np.int64([-1, 5])
    ),
    "padding chosen axes": _case('y = Pad(x, by, "", axes)', by=np.int64([1, 2]), axes=np.int64([-2])),
    "gelu": _case("y = Gelu(x)", 20),
    "gelu by tanh": _case('y = Gelu<approximate="tanh">(x)', 20),
    "mish": _case("y = Mish(x)"),
    "a cast like another": _case("two = CastLike(k, x)  y = Mul(x, two)", k=np.int64(2)),
    "group norm": _case(
        "y = GroupNormalization<num_groups=5>(x, s, b)", 21, s=normal(10), b=normal(10, seed=1)
    ),
    "attention": _case("y = Attention(x, x, x)", 23),
    "causal attention": _case("y = Attention<is_causal=1>(x, x, x)", 23),
    "masked attention": _case("y = Attention(x, x, x, m)", 24, m=np.tri(4, dtype=bool)),
    "attention of flat heads": _case(
        "r = Reshape(x, to)  k = Reshape(x, to)  y = Attention<q_num_heads=4, kv_num_heads=4>(r, k, k)",
        23,
        output="float[A,B,C] y",
        to=np.int64([-1, 10, 24]),
    ),
    "rms norm": _case("y = RMSNormalization(x, s)", 23, s=normal(6)),
    "rotary positions": _case(
        "y = RotaryEmbedding(x, cos, sin, at)",
        23,
        cos=normal(8, 3),
        sin=normal(8, 3, seed=1),
        at=np.tile(np.arange(4), (3, 1)),
    ),
    "swish": _case("y = Swish(x)", 24),
    "instance norm": _case("y = InstanceNormalization(x, s, b)", s=normal(10), b=normal(10, seed=1)),
    "layer norm with no bias": _case("y = LayerNormalization(x, s)", s=normal(6)),
    "the upper triangle": _case(
        "r = Reshape(x, to)  y = Trilu(r)", output="float[A,B,C] y", to=np.int64([-1, 4, 6])
    ),
    "bilinear sampling": _case('y = GridSample<mode="linear">(x, grid)', 20, grid=normal(3, 5, 5, 2) / 2),
    "a transposed layer norm": _case(
        "t = Transpose<perm=[0,2,3,1]>(x)  y = LayerNormalization(t, s, b)",
        s=normal(10),
        b=normal(10, seed=1),
    ),
}


def _paired(body):
    """In FP16. `#v` is `v` after a pair, and `w` and `u` are INT8 weights."""
    steps = []
    for step in f"h = Cast<to=10>(x)  {body}".split("  "):
        steps.append(re.sub(r"#(\w+)", r"\1d", step))
        if f"#{(v := step.split()[0])}" in body:
            steps.append(f"{v}q = QuantizeLinear({v}, s, z)  {v}d = DequantizeLinear({v}q, s, z)")
    weights = "w = DequantizeLinear<axis=0>(w8, ws, wz)  u = DequantizeLinear<axis=0>(u8, ws, wz)"
    graph = f"""g (float[N,32,8,8] x) => (float[N,32,8,8] y) {{
        {weights}  {"  ".join(steps)}  y = Cast<to=1>(end) }}"""
    w8, u8 = np.random.default_rng(0).integers(-127, 128, (2, 32, 32, 1, 1), np.int8)
    halves = {
        "s": 0.04,
        "ws": [0.002] * 32,
        "f": normal(32, 32, 1, 1, scale=0.2),
        "k": 1 + normal(32, 1, 1) / 4,
    }
    halves = {name: np.asarray(each, np.float16) for name, each in halves.items()}
    return parse_model(graph, 19, w8=w8, u8=u8, z=np.int8(0), wz=np.zeros(32, np.int8), **halves)


# Each stopped TensorRT 8.6 at an assertion: in mergeScales, and in filterQDQFormats.
ASSERTED = {
    "a factor for each channel before a pair": _paired(
        "c = Conv(#h, w)  a = HardSwish(c)  m = Mul(a, k)  end = Conv(#m, u)"
    ),
    "an INT8 convolution whose residual sum stays float": _paired(
        "a = Conv(#h, w)  r = Relu(a)  c = Conv(#r, u)  t = Add(c, #h)  d = Conv(t, f)  end = Add(d, t)"
    ),
}
