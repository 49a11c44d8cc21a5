import shutil
import subprocess

import pynvml
import pytest

from calibrant.errors import SpecError
from calibrant.hardware import deployer
from calibrant.hardware.gpu_names import parse_gpu


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU")
def test_the_real_gpu_is_what_nvidia_smi_reports():
    command = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    capability = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]
    assert parse_gpu(deployer.local_gpu()) == int(capability.replace(".", ""))


def test_among_unlike_gpus_only_the_visible_ones_count(monkeypatch):
    stand_ins = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": lambda device: f"GPU-{device}abc",
        "nvmlDeviceGetName": lambda device: ["Some new card", "NVIDIA A10"][device],
        "nvmlDeviceGetCudaComputeCapability": lambda device: [(7, 5), (8, 6)][device],
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(pynvml, name, stand_in)
    for visible, expected in [("1", "a10"), ("GPU-0a", "sm75")]:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert deployer.local_gpu() == expected
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    with pytest.raises(SpecError, match=r"sm75, sm86.*--gpu"):
        deployer.local_gpu()


def test_the_installed_runtime_is_found_with_the_version_that_engines_record():
    tensorrt_rtx = pytest.importorskip("tensorrt_rtx")
    assert deployer.installed_runtimes()["tensorrt-rtx"] == tensorrt_rtx.__version__
