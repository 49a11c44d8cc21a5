"""GPTQ's inner loop on a GPU, with a thread for each output channel. gptq_cpu.py says what it does."""

from typing import Any

import cupy
import numpy as np

_THREADS = 64
_KERNEL = cupy.RawKernel(
    """
    extern "C" __global__ void round_block(float* errors, float* pulls, const float* feedback,
            const float* divisors, int groups, int width, int outputs, int start, int count, float limit,
            int is_e4m3) {
        const size_t thread = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
        const size_t group = thread / outputs, output = thread % outputs;
        if (group >= groups) return;
        float lost[64];
        for (int offset = 0; offset < count; offset++) {
            const size_t column = group * width + start + offset;
            float& pull = pulls[(group * count + offset) * outputs + output];
            float& own = errors[column * outputs + output];
            float value = pull;
            for (int earlier = 0; earlier < offset; earlier++)
                value += feedback[column * width + start + earlier] * lost[earlier];
            value = own == 0 ? 0.0f : fminf(fmaxf((own + value) * divisors[column], -limit), limit);
            const float step = is_e4m3 ? ldexpf(1, max(ilogbf(value), -6) - 3) : 1;
            pull = value = rintf(value / step) * step;
            own = lost[offset] = own - value / divisors[column];
        }
    }
    """,
    "round_block",
)


def round_block(
    errors: Any, pulls: Any, feedback: Any, divisors: Any, start: int, limit: float, is_e4m3: bool
) -> None:
    groups, width, outputs = errors.shape
    sizes = np.array([groups, width, outputs, start, pulls.shape[1]], np.int32)
    arguments = errors, pulls, feedback, divisors, *sizes, np.float32(limit), np.int32(is_e4m3)
    _KERNEL((-(-groups * outputs // _THREADS),), (_THREADS,), arguments)
