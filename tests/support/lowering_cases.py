"""Small graphs that TensorRT 8.6 misreads, refuses or aborts on as they are written."""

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
