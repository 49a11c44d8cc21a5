"""Build a small INT8 engine with one runtime, run it if its GPU is here, and print what happened as JSON.

`calibrant doctor` starts this as a process of its own, since a broken builder may abort.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx
import onnx.parser
from numpy.typing import NDArray

from calibrant.errors import CalibrantError
from calibrant.hardware.targets import Runtime, incompatibility
from calibrant.runtime.device import device_memory
from calibrant.runtime.runner import EngineRunner
from calibrant.spec.build import BuilderOptions
from calibrant.spec.shapes import ShapeRange
from calibrant_workers.engines.builder import build_engine
from calibrant_workers.engines.inspection import execution_obstacle
from calibrant_workers.engines.library import Library
from calibrant_workers.engines.probe import this_host
from calibrant_workers.evaluation.noise import decibels

_MODEL = """
    <ir_version: 9, opset_import: ["": 19]>
    check (float[N,32,8,8] x) => (float[N,32,8,8] y) <int8 zero = {0}> {
        half = Cast<to=10>(x)
        q = QuantizeLinear(half, scale, zero)
        dq = DequantizeLinear(q, scale, zero)
        weights = DequantizeLinear<axis=0>(w, scales, zeros)
        sum = Conv(dq, weights)
        y = Cast<to=1>(sum)
    }
"""
_STEP = 2.0**-7
_LEAST_DB = 40  # Only FP16 rounding stands between the two.
_CAPABILITY_WITHOUT_GPU = 86


def self_test(runtime: Runtime) -> str:
    generator = np.random.default_rng(0)
    weights = generator.integers(-127, 128, (32, 32, 1, 1), dtype=np.int8)
    x = (generator.integers(-127, 128, (2, 32, 8, 8)) * _STEP).astype(np.float32)
    expected = np.einsum("kc,nchw->nkhw", weights[..., 0, 0] * _STEP, x)

    gpu = this_host().gpu
    usable = gpu and not incompatibility(runtime, gpu.capability)
    capability = gpu.capability if gpu and usable else _CAPABILITY_WITHOUT_GPU
    library = Library(runtime)
    profile = {"x": ShapeRange(min=[1, 32, 8, 8], opt=[2, 32, 8, 8], max=[4, 32, 8, 8])}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "check.onnx")
        onnx.save(_model(weights), path)
        plan = build_engine(library, path, capability, [profile], BuilderOptions(), b"").plan
    built = f"{library} built an INT8 engine for sm{capability}"
    if obstacle := execution_obstacle(runtime, capability, gpu):
        return f"{built}; it was not run, since {obstacle}"

    with device_memory() as memory, EngineRunner(library, plan, memory) as runner:
        error = runner.run({"x": x})["y"] - expected
    sqnr_db = decibels(np.square(expected).sum(), np.square(error).sum())
    if sqnr_db < _LEAST_DB:
        raise CalibrantError("engine_failed", f"{built}, but it gives wrong results, at {sqnr_db:.1f} dB")
    return f"{built}, which ran and matched NumPy to {sqnr_db:.0f} dB"


def _model(weights: NDArray[np.int8]) -> onnx.ModelProto:
    model = onnx.parser.parse_model(_MODEL)
    constants: dict[str, NDArray[Any]] = {
        "w": weights,
        "scale": np.array(_STEP, np.float16),
        "scales": np.full(len(weights), _STEP, np.float16),
        "zeros": np.zeros(len(weights), np.int8),
    }
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, name) for name, v in constants.items())
    return model


if __name__ == "__main__":
    try:
        print(json.dumps({"found": self_test(cast(Runtime, sys.argv[1]))}))
    except CalibrantError as error:
        print(json.dumps({"error": error.problem.model_dump()}))
