import os
import shutil
import subprocess
import sys

import pytest

from calibrant.errors import SpecError
from calibrant.hardware import deployer
from calibrant.hardware.gpu_names import parse_gpu
from calibrant.hardware.machine import Gpu
from tests.support.classic.machines import v100_with


def offer(monkeypatch, cards):
    gpus = [Gpu(name=name, capability=sm, memory_mib=1, cuda_version="13.0") for name, sm in cards.items()]
    monkeypatch.setattr(deployer, "find_gpus", lambda: gpus)


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU")
def test_the_real_gpu_is_what_nvidia_smi_reports():
    command = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    capability = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]
    assert parse_gpu(deployer.local_gpu()) == int(capability.replace(".", ""))


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        ({"NVIDIA A10": 86}, "a10"),
        ({"Some new card": 75}, "sm75"),
        ({"NVIDIA A10": 86, "NVIDIA A40": 86}, "sm86"),
    ],
)
def test_the_local_gpu_is_the_card_or_else_the_kind_that_cuda_offers(monkeypatch, cards, expected):
    offer(monkeypatch, cards)
    assert deployer.local_gpu() == expected


@pytest.mark.parametrize(
    ("cards", "message"),
    [({"Some new card": 75, "NVIDIA A10": 86}, r"sm75, sm86.*--gpu"), ({}, r"no NVIDIA GPU.*--gpu")],
)
def test_without_one_kind_of_gpu_it_has_to_be_named(monkeypatch, cards, message):
    offer(monkeypatch, cards)
    with pytest.raises(SpecError, match=message):
        deployer.local_gpu()


def test_the_driver_is_asked_in_another_process_and_a_broken_tensorrt_is_named(tmp_path):
    environment = os.environ | v100_with(tmp_path, "10.4")
    script = (
        "import sys; from calibrant.hardware.deployer import local_gpu;"
        "from calibrant_workers.engines.probe import probe_machine as probe;"
        "print(local_gpu(), probe().like_gpus, probe().refusal, 'tensorrt' in sys.modules)"
    )

    def found():
        return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip()

    assert found() == "v100 [0] None False"
    (tmp_path / "tensorrt.py").write_text("raise OSError('no libnvinfer')")
    assert found() == "v100 [0] TensorRT is installed but does not load: OSError: no libnvinfer False"


def test_the_installed_runtime_is_found_with_the_version_that_engines_record():
    tensorrt_rtx = pytest.importorskip("tensorrt_rtx")
    assert deployer.installed_runtimes()["tensorrt-rtx"] == tensorrt_rtx.__version__
