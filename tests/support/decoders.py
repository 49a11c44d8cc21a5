"""A small decoder with the traits that matter to INT4: a few loud channels, a gated MLP and a wide head."""

import numpy as np

from tests.support.models import normal, parse_model
from tests.support.quantizing import uneven

_BLOCK = """
    n{n} = LayerNormalization(h{n}, gain{n})
    gate{n} = MatMul(n{n}, wg{n})  up{n} = MatMul(n{n}, wu{n})
    open{n} = Sigmoid(gate{n})  mixed{n} = Mul(open{n}, up{n})
    down{n} = MatMul(mixed{n}, wd{n})  h{next} = Add(h{n}, down{n})"""


def decoder(width=192, inner=320, depth=2, words=500, tied=False):
    blocks = "".join(_BLOCK.format(n=n, next=n + 1) for n in range(depth))
    graph = f"""g (int64[N,T] ids) => (float[N,T,{words}] logits) {{
        h0 = Gather(table, ids) {blocks}  logits = MatMul(h{depth}, head) }}"""
    table = normal(words, 24, seed=1) @ normal(24, width, seed=2, scale=0.2) + normal(words, width, scale=0.3)
    weights = {"table": table, "head": table.T.copy() if tied else normal(width, words, seed=3, scale=0.1)}
    for n in range(depth):
        weights[f"gain{n}"] = uneven(width, n, spread=20)
        for seed, (name, shape) in enumerate(
            {"wg": (width, inner), "wu": (width, inner), "wd": (inner, width)}.items()
        ):
            weights[f"{name}{n}"] = normal(*shape, seed=10 * n + seed + 4, scale=0.5 / shape[0] ** 0.5)
    return parse_model(graph, **weights)


def tokens(seed, words=500, shape=(16, 24)):
    return {"ids": np.random.default_rng(seed).integers(0, words, shape)}
