import pytest

from calibrant.errors import CalibrantError
from calibrant.hardware.machine import Gpu, Machine
from calibrant.hardware.targets import build_queue


def machine(capability=None, os="linux", **versions):
    gpu = capability and Gpu(name="Card", capability=capability, memory_mib=16_000, cuda_version="13.0")
    return Machine(os=os, architecture="x86_64", gpu=gpu, **versions)


def test_a_classic_worker_takes_only_its_own_gpu_and_version():
    t4 = machine(75, tensorrt="10.13.3.9")
    assert t4.default_runtime == "tensorrt"
    for version in (None, "10", "10.13", "10.13.3", "10.13.3.9"):
        assert build_queue("tensorrt", 75, version) in t4.queues
    assert len(t4.queues) == 5
    assert t4.queues_under("build") == t4.queues_under("build.tensorrt.sm75") == t4.queues
    for queue in ("build.tensorrt.sm86", "build.tensorrt.sm75.10.1", "build.tensorrt-rtx"):
        with pytest.raises(CalibrantError, match=r"Card.*sm75.*10\.13\.3\.9") as raised:
            t4.queues_under(queue)
        assert raised.value.code == "unusable_worker"


def test_without_a_gpu_only_rtx_builds_are_taken():
    laptop = machine(tensorrt="11.4.0.106", tensorrt_rtx="1.7.1.116")
    laptop.check()
    assert laptop.default_runtime == "tensorrt-rtx"
    assert laptop.queues == laptop.queues_under(build_queue("tensorrt-rtx", 86))


@pytest.mark.parametrize(
    ("impossible", "reason"),
    [
        (machine(70, tensorrt="10.5.0"), r"10\.5\.0.*V100.*10\.4"),
        (machine(70, tensorrt="11.4.0.106"), r"11\.4\.0.*V100.*10\.4"),
        (machine(120, tensorrt="10.7.0.post1"), r"10\.7\.0.*sm120.*10\.8"),
        (machine(75, tensorrt="8.5.3"), r"8\.5\.3.*8\.6.*10\.4.*11\.x"),
        (machine(75, tensorrt="10.0.1"), r"10\.0\.1.*8\.6.*10\.4.*11\.x"),
        (machine(120, tensorrt="8.6.1"), r"8\.6\.1.*sm120.*10\.8"),
        (machine(75, tensorrt="12.0.0"), r"12\.0\.0.*10\.4.*11\.x"),
        (machine(61, tensorrt="10.4.0"), "too old"),
        (machine(86, os="windows", tensorrt="10.4.0"), "only on Linux"),
        (machine(86, tensorrt_error="libnvinfer.so.11 is missing"), "libnvinfer"),
    ],
)
def test_an_impossible_pair_is_refused_at_start(impossible, reason):
    assert impossible.queues == []
    with pytest.raises(CalibrantError, match=reason) as raised:
        impossible.check()
    assert raised.value.code == "unusable_worker"


@pytest.mark.parametrize(
    ("capability", "version"),
    [(70, "8.6.1"), (90, "8.6.0.12"), (70, "10.4.0"), (75, "10.10.0.31"), (120, "10.8.0.43")],
)
def test_the_edges_of_the_supported_range_are_accepted(capability, version):
    assert machine(capability, tensorrt=version).refusal is None


@pytest.mark.parametrize(
    ("built_for", "driver", "is_refused"),
    [("13", "12.8", True), ("13", "13.0", False), ("12", "13.1", False)],
)
def test_a_driver_too_old_for_the_cuda_build_stops_the_worker(built_for, driver, is_refused):
    gpu = Gpu(name="NVIDIA L4", capability=89, memory_mib=24_000, cuda_version=driver)
    machine = Machine(os="linux", architecture="x86_64", gpu=gpu, tensorrt="11.4.0", tensorrt_cuda=built_for)
    assert ("580" in (machine.refusal or ""), machine.queues == []) == (is_refused, is_refused)
