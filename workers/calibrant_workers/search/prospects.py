"""Whether INT4 can be the fastest at the shapes that are deployed, which `auto` asks before it searches."""

import math

from calibrant_workers.quantization.layers import MATRIX_PRODUCTS, find_layers
from calibrant_workers.quantization.thresholds import Thresholds
from calibrant_workers.search.bench import Bench


def against_int4(bench: Bench) -> str | None:
    """It computes no faster than FP16, so it gains only where reading the weights takes the time."""
    if bench.evaluation is None or bench.calibration is None:
        return "there is no calibration data"
    sizes = [layer.size for layer in find_layers(bench.model) if layer.op in MATRIX_PRODUCTS]
    if sum(sizes) < Thresholds.least_int4_weights * max(len(sizes), 1):
        return "the model has too few weights in matrices to gain by it"
    seen = dict.fromkeys(bench.opt_shapes, 0)
    for batch in bench.evaluation if seen else ():
        seen = {name: count + batch.inputs[name].size for name, count in seen.items()}
    # The work follows the input that is smallest beside the data's: a step's one token, and not its cache.
    shares = [
        size / count for name, count in seen.items() if count and (size := math.prod(bench.opt_shapes[name]))
    ]
    rows = bench.profile.all_multiply_adds * min(shares, default=1 / len(bench.evaluation.sizes)) / sum(sizes)
    if rows > Thresholds.most_int4_rows:
        return "at the profile's opt shapes, computing takes longer than reading the weights"
    return None
