"""GPTQ's CUDA kernel, compiled for the CPU and run a thread at a time.

This shows its arithmetic and its indices. Only the `gpu` tests of test_gptq.py show that CuPy launches it.
"""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest

from calibrant_workers.quantization.algorithms import gptq
from calibrant_workers.quantization.grids import FP8, INT4, INT8

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="it needs a C++ compiler")

PRELUDE = """
#include <algorithm>
#include <cmath>
#define __global__
using std::max;
struct { int x; } blockIdx, blockDim, threadIdx;
extern "C" void be_thread(int block, int size, int thread) {
    blockIdx.x = block, blockDim.x = size, threadIdx.x = thread;
}
"""


@pytest.fixture
def cupy(tmp_path):
    class CuPy:
        @staticmethod
        def RawKernel(source, name):  # noqa: N802
            command = ["c++", "-x", "c++", "-shared", "-fPIC", "-o", tmp_path / "kernel.so", "-"]
            subprocess.run(command, input=PRELUDE + source, text=True, check=True)
            library = ctypes.CDLL(tmp_path / "kernel.so")

            def launch(grid, block, arguments):
                values = [
                    each.ctypes if each.ndim else np.ctypeslib.as_ctypes(np.array(each)) for each in arguments
                ]
                for number, thread in np.ndindex(*grid, *block):
                    library.be_thread(number, *block, thread)
                    library[name](*values)

            return launch

    return CuPy


@pytest.mark.parametrize("grid", [INT8, FP8, INT4], ids=["int8", "fp8", "int4"])
def test_the_cuda_kernel_rounds_as_the_cpu_does(cupy, grid):
    random, (groups, width, outputs, start) = np.random.default_rng(0), (2, 100, 45, 64)
    weights = random.normal(0, grid.limit / 2, (groups, width, outputs)) * (random.random(outputs) > 0.1)
    pulls = random.normal(0, 0.3, (groups, width - start, outputs))
    given = weights, pulls, random.normal(0, 0.1, (groups, width, width)), random.uniform(0.5, 2, pulls.shape)
    on_cpu, on_gpu = ([np.float32(each) for each in given] for _ in range(2))
    for library, arrays in ((np, on_cpu), (cupy, on_gpu)):
        gptq._inner_loop(library)(*arrays, start, grid.lowest, grid.limit, grid is FP8)
    np.testing.assert_array_equal(on_gpu[1], on_cpu[1])
    np.testing.assert_allclose(on_gpu[0], on_cpu[0], atol=1e-3)
    assert on_gpu[1].min() == grid.lowest
