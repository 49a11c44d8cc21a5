"""Arrays shaped like real activations, and like the ones that break histograms."""

import numpy as np

SHAPES = {
    "normal": lambda rng, n: rng.standard_normal(n),
    "relu": lambda rng, n: np.maximum(rng.standard_normal(n), 0),
    "laplace": lambda rng, n: rng.laplace(0.3, 2, n),
    "heavy tails": lambda rng, n: rng.standard_t(3, n),
    "lognormal": lambda rng, n: rng.lognormal(0, 1.5, n),
    "uniform": lambda rng, n: rng.uniform(-5, 3, n),
    "tiny": lambda rng, n: rng.standard_normal(n) * 1e-20,
}


def draw(shape, size, seed=0):
    return SHAPES[shape](np.random.default_rng(seed), size).astype(np.float32)


def awkward_values(dtype, size, seed=0):
    """Random bit patterns, mixed with ordinary values and with every special one."""
    rng, width = np.random.default_rng(seed), np.dtype(dtype).itemsize
    values = np.frombuffer(bytearray(rng.bytes(size * width)), dtype)
    limits = np.finfo(dtype)
    special = np.array([0, -0.0, np.inf, -np.inf, np.nan, limits.min, limits.smallest_subnormal, 1], dtype)
    # Two NaNs that differ from an infinity only in their last bit.
    special = np.concatenate([special, (special[2:4].view(f"u{width}") + 1).view(dtype)])
    kind = rng.integers(0, 3, size)
    values[kind == 1] = rng.choice(special, (kind == 1).sum())
    values[kind == 2] = rng.standard_normal((kind == 2).sum())
    return values
