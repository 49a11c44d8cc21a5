"""Buffer handling, on host memory everywhere and through the real pycuda where there is a GPU."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

from calibrant.errors import CalibrantError
from calibrant.runtime.device import device_memory
from calibrant.runtime.runner import EngineRunner
from calibrant.spec.build import BuilderOptions
from calibrant.spec.shapes import ShapeRange
from calibrant_workers.engines.builder import build_engine
from calibrant_workers.engines.library import Library
from calibrant_workers.engines.probe import probe_machine, this_host
from tests.support.classic.host_cuda import HostCuda
from tests.support.classic.stand_in import TensorRT
from tests.support.models import conv_model, normal, parse_model, run_model, write_model


@pytest.fixture
def real_cuda():
    if not this_host().gpu:
        pytest.skip("needs a GPU")
    return pytest.importorskip("pycuda.driver")


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def memory(request, monkeypatch):
    if request.param == "gpu":
        request.getfixturevalue("real_cuda")
    else:
        monkeypatch.setitem(sys.modules, "pycuda.driver", HostCuda())
        monkeypatch.setitem(sys.modules, "pycuda", SimpleNamespace(driver=sys.modules["pycuda.driver"]))
    with device_memory() as memory:
        yield memory


@pytest.fixture
def load(memory, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorrt", TensorRT())

    def load(model, *profiles):
        library = Library("tensorrt")
        spans = [
            {name: ShapeRange(min=low, opt=high, max=high) for name, (low, high) in p.items()}
            for p in profiles
        ]
        built = build_engine(library, write_model(model, tmp_path / "m.onnx"), 75, spans, BuilderOptions())
        return EngineRunner(library, built.plan, memory)

    return load


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "uint8", "int32", "int64", "bool"])
@pytest.mark.parametrize("shape", [(), (1,), (3, 1001), (2, 0, 4)])
def test_arrays_come_back_unchanged(memory, dtype, shape):
    array = np.asarray(np.random.default_rng(0).integers(0, 100, shape), dtype)
    assert memory.upload("x", array) != 0
    np.testing.assert_array_equal(memory.download("x", shape, dtype), array, strict=True)


def test_a_strided_array_is_sent_in_row_major_order(memory):
    array = normal(6, 10).T[::2]
    memory.upload("x", array)
    np.testing.assert_array_equal(memory.download("x", array.shape, array.dtype), array)


def test_a_buffer_is_reused_until_it_must_grow(memory):
    address = memory.reserve("x", 4096)
    assert memory.reserve("x", 16) == address
    large = normal(1 << 20)
    memory.upload("x", large)
    np.testing.assert_array_equal(memory.download("x", large.shape, large.dtype), large)


def test_each_profile_runs_at_its_own_shapes(load):
    model = conv_model()
    runner = load(model, {"x": ([1, 16, 8, 8], [2, 16, 8, 8])}, {"x": ([5, 16, 8, 8], [9, 16, 8, 8])})
    for profile, batch in [(0, 1), (1, 9), (0, 2), (1, 5)]:
        runner.use_profile(profile)
        x = normal(batch, 16, 8, 8, seed=batch)
        np.testing.assert_array_equal(runner.run({"x": x})["y"], run_model(model, x=x)[0])
    assert runner.latency_ms(runs=3) >= 0
    with pytest.raises(CalibrantError, match=r'"x".*\[1, 16, 8, 8\]') as raised:
        runner.run({"x": normal(1, 16, 8, 8)})
    assert raised.value.code == "input_mismatch"


def test_an_output_sized_by_the_data_may_be_empty_and_then_grow(load):
    runner = load(parse_model("g (float[6] x) => (int64[1,K] y) { y = NonZero(x) }"))
    for values, expected in [([0] * 6, []), ([0, 2, 0, 0, 1, 0], [1, 4]), ([1] * 6, list(range(6)))]:
        assert runner.run({"x": np.float32(values)})["y"].tolist() == [expected]


def test_a_shape_input_stays_on_the_host_and_a_scalar_keeps_its_rank(load):
    graph = (
        "g (float[12] x, int64[2] to, float gain) => (float[A,B] y) { r = Reshape(x, to) y = Mul(r, gain) }"
    )
    runner = load(parse_model(graph), {"to": ([2, 2], [6, 6])})
    x = normal(12)
    y = runner.run({"x": x, "to": np.int32([3, 4]), "gain": np.float64(2)})["y"]
    np.testing.assert_array_equal(y, x.reshape(3, 4) * 2)


@pytest.mark.gpu
def test_copies_are_ordered_with_work_on_the_stream(real_cuda):
    array = normal(1 << 24)
    with device_memory() as memory:
        source, target = memory.upload("x", array), memory.reserve("y", array.nbytes)
        assert source % 256 == target % 256 == 0  # TensorRT requires it.
        assert memory.stream == memory._stream.handle != 0

        def launch():
            real_cuda.memcpy_dtod_async(target, source, array.nbytes, memory._stream)

        launch()
        np.testing.assert_array_equal(memory.download("y", array.shape, array.dtype), array)
        assert memory.time(launch, runs=3) > 0


@pytest.mark.gpu
def test_running_out_of_memory_is_one_error_and_leaves_nothing_allocated(real_cuda):
    def exhaust():
        with device_memory() as memory:
            memory.reserve("small", 1 << 30)
            memory.reserve("huge", 1 << 42)

    with device_memory():
        before = real_cuda.mem_get_info()[0]
        with pytest.raises(CalibrantError, match="out of memory"):
            exhaust()
        assert real_cuda.mem_get_info()[0] > before - (1 << 29)


@pytest.mark.gpu
def test_the_probe_agrees_with_pycuda(real_cuda):
    real_cuda.init()
    device, gpu = real_cuda.Device(0), probe_machine().gpu
    assert (gpu.name, divmod(gpu.capability, 10)) == (device.name(), device.compute_capability())
    assert gpu.memory_mib == device.total_memory() >> 20
