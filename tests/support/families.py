"""A small model of each family that fuses in its own way, with data."""

import numpy as np
from onnx import numpy_helper

from tests.support.models import normal, parse_model

PICTURE, SAME = "float[N,32,32,32] x", "pads=[1,1,1,1]"


def _convolutional(body, **shapes):
    weights = {
        name: normal(*shape, seed=seed, scale=np.prod(shape[1:]) ** -0.5)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    # A loud channel that is not used makes the first pair noisy. Beside that, optional pairs cost little.
    x, weights["w0"][:, 0] = normal(16, 32, 32, 32), 0
    x[:, 0] *= 8
    graph = f"g ({PICTURE}) => (float[N,32,H,W] y) {{ {body} }}"
    return parse_model(graph, b=normal(32, scale=0.1), **weights), {"x": x}


def residual():
    body = f"""c0 = Conv(x, w0, b)  r0 = Relu(c0)  c1 = Conv<{SAME}>(r0, w1, b)  r1 = Relu(c1)
        c2 = Conv<{SAME}>(r1, w2, b)  sum = Add(c2, r0)  r2 = Relu(sum)  y = Conv(r2, w3, b)"""
    return _convolutional(body, w0=(32, 32, 1, 1), w1=(32, 32, 3, 3), w2=(32, 32, 3, 3), w3=(32, 32, 1, 1))


def silu():
    """With a residual sum after the activation, as YOLO has it."""
    body = f"""c0 = Conv(x, w0, b)  s0 = Sigmoid(c0)  a0 = Mul(c0, s0)  c1 = Conv<{SAME}>(a0, w1, b)
        s1 = Sigmoid(c1)  a1 = Mul(c1, s1)  sum = Add(a0, a1)  y = Conv(sum, w2, b)"""
    return _convolutional(body, w0=(32, 32, 1, 1), w1=(32, 32, 3, 3), w2=(32, 32, 1, 1))


def depthwise():
    """With squeeze-and-excite."""
    body = f"""c0 = Conv(x, w0, b)  r0 = Relu(c0)  c1 = Conv<{SAME}, group=32>(r0, w1, b)  r1 = Relu(c1)
        pool = GlobalAveragePool(r1)  e = Conv(pool, w2, b)  gate = Sigmoid(e)  excited = Mul(r1, gate)
        y = Conv(excited, w3, b)"""
    return _convolutional(body, w0=(32, 32, 1, 1), w1=(32, 1, 3, 3), w2=(32, 32, 1, 1), w3=(32, 32, 1, 1))


def affine():
    """As PaddleOCR's blocks: a hard swish spelt out, and then one factor and one offset for all channels."""
    steps = "s# = Add(c#, three)  k# = Clip(s#, zero, six)  m# = Mul(c#, k#)  h# = Div(m#, six)"
    steps += "  f# = Mul(factor, h#)  a# = Add(f#, offset)"
    body = f"""c0 = Conv(x, w0, b)  {steps.replace("#", "0")}  c1 = Conv<{SAME}, group=32>(a0, w1, b)
        {steps.replace("#", "1")}  c2 = Conv(a1, w2, b)  a2 = HardSwish(c2)  y = Conv(a2, w3, b)"""
    model, data = _convolutional(
        body, w0=(32, 32, 1, 1), w1=(32, 1, 3, 3), w2=(32, 32, 1, 1), w3=(32, 32, 1, 1)
    )
    numbers = {"zero": 0, "three": 3, "six": 6, "factor": [0.7], "offset": [0.2]}
    model.graph.initializer.extend(numpy_helper.from_array(np.float32(v), k) for k, v in numbers.items())
    return model, data


def upsampling():
    body = """c0 = Conv(x, w0, b)  r0 = Relu(c0)  up = ConvTranspose<strides=[2,2]>(r0, w1, b)
        y = Conv(up, w2, b)"""
    return _convolutional(body, w0=(32, 32, 1, 1), w1=(32, 32, 2, 2), w2=(32, 32, 1, 1))


def transformer(head=32, tokens=24, joint=False, sharpness=(1, 1), offset=0, tails=3):
    """Blocks of four heads. `sharpness` multiplies each one's scores, and `offset` moves its values.

    Heavy `tails` make the usual pairs noisy. Beside that, attention's cost little.
    """
    width, lines, weights = 4 * head, [], {}
    for n, factor in enumerate(sharpness):
        shapes = {"w": (width, 3 * width)} if joint else {f"w{each}": (width, width) for each in "qkv"}
        shapes |= {"wo": (width, width), "wu": (width, 2 * width), "wd": (2 * width, width)}
        for seed, (name, shape) in enumerate(shapes.items(), 10 * n):
            weights[f"{name}{n}"] = normal(*shape, seed=seed, scale=shape[0] ** -0.5)
        weights[f"scale{n}"] = np.float32(factor * head**-0.5)
        parts = " ".join(f"{each}# = MatMul(h#, w{each}#)" for each in "qkv")
        if joint:
            parts = "all# = MatMul(h#, w#)  q#, k#, v# = Split<axis=2>(all#)"
        block = f"""h# = LayerNormalization(x#, ones)  {parts}  vb# = Add(v#, offset)
            qh# = Reshape(q#, heads)  kh# = Reshape(k#, heads)  vh# = Reshape(vb#, heads)
            qt# = Transpose<perm=[0,2,1,3]>(qh#)  kt# = Transpose<perm=[0,2,3,1]>(kh#)
            vt# = Transpose<perm=[0,2,1,3]>(vh#)  raw# = MatMul(qt#, kt#)  scaled# = Mul(raw#, scale#)
            masked# = Add(scaled#, mask)  p# = Softmax(masked#)  mixed# = MatMul(p#, vt#)
            back# = Transpose<perm=[0,2,1,3]>(mixed#)  joined# = Reshape(back#, flat)
            o# = MatMul(joined#, wo#)  r# = Add(x#, o#)  u# = MatMul(r#, wu#)  a# = Relu(u#)
            d# = MatMul(a#, wd#)  x{n + 1} = Add(r#, d#)"""
        lines.append(block.replace("#", str(n)))
    graph = f"""g (float[N,T,{width}] x0, float[N,1,1,T] mask) => (float[N,T,{width}] x{len(lines)}) {{
        {" ".join(lines)} }}"""
    constants = {
        "heads": np.int64([0, 0, 4, head]),
        "flat": np.int64([0, 0, width]),
        "ones": np.ones(width, "f"),
    }
    model = parse_model(graph, offset=normal(width, scale=offset), **constants, **weights)
    return model, {"x0": normal(32, tokens, width) ** tails, "mask": np.zeros((32, 1, 1, tokens), "f")}
