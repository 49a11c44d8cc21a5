"""Running one test on the CPU and, where there is one, on a GPU."""

import pytest

from calibrant_workers.inference.device import cuda_obstacle

needs_cuda = [pytest.mark.gpu, pytest.mark.skipif(cuda_obstacle() is not None, reason="needs CUDA")]
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]
