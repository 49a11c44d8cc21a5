"""GPTQ's inner loop on the CPU. gptq_cuda.py has the same for a GPU."""

import math
from typing import Any

import numpy as np

from calibrant_workers.compiling import compiled


@compiled
def round_block(
    errors: Any, pulls: Any, feedback: Any, divisors: Any, start: int, limit: float, is_e4m3: bool
) -> None:
    """Round the columns from `start`, of [groups, K, outputs], one after another.

    In those columns `errors` comes with the weights and leaves with what rounding took from them. `pulls`
    comes with what earlier blocks' errors ask of them, and leaves with their codes.
    """
    high = np.float32(limit)
    for group in range(pulls.shape[0]):
        for offset in range(pulls.shape[1]):
            column = start + offset
            pull, own, divisor = pulls[group, offset], errors[group, column], divisors[group, column]
            for earlier in range(start, column):
                share, error = feedback[group, column, earlier], errors[group, earlier]
                for output in range(pull.size):
                    pull[output] += share * error[output]
            for output in range(pull.size):
                wanted = own[output] + pull[output] * np.float32(own[output] != 0)  # A pruned one stays 0.
                pull[output] = min(max(wanted * divisor, -high), high)
            if is_e4m3:
                for output in range(pull.size):
                    step = math.ldexp(1.0, max(math.frexp(pull[output])[1] - 4, -9))
                    pull[output] = np.rint(pull[output] / step) * step
            else:
                np.rint(pull, pull)
            inverse = np.float32(1) / divisor
            for output in range(pull.size):
                own[output] -= pull[output] * inverse
