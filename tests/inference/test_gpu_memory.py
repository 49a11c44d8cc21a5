"""A job's use of the GPU's memory, and what it does when there is too little."""

import numpy as np
import onnx_ir as ir
import pytest

from calibrant.system.settings import Settings
from calibrant_workers.evaluation import probing, simulation
from calibrant_workers.evaluation.switches import FP16_SWITCHES, switchable_rounding
from calibrant_workers.graph.normalize import normalize
from calibrant_workers.inference import gpu_memory, session
from tests.support.devices import needs_cuda
from tests.support.models import conv_model, normal, parse_model, write_conv_shards
from tests.support.pipeline import InProcessJob


def on_cuda(test):
    return needs_cuda[0](needs_cuda[1](test))


@on_cuda
def test_the_branches_of_many_ifs_share_one_stream(tmp_path):
    import os

    import pynvml

    body = " ".join(f"x{n + 1} = Sin(x{n})" for n in range(100))
    model = normalize(ir.from_proto(parse_model(f"g (float[N,64] x0) => (float[N,64] x100) {{ {body} }}")))
    switchable, nodes = switchable_rounding(model, {}, ())
    settings, x = Settings(device="cuda"), normal(8, 64)
    opened = simulation.open_model(simulation.simulated(switchable, settings), settings, tmp_path)
    pynvml.nvmlInit()

    def used():
        using = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
        return next(each.usedGpuMemory for each in using if each.pid == os.getpid())

    before, expected = used(), x
    exact, rounded = (
        opened.run(None, {"x0": x, FP16_SWITCHES: np.full(len(nodes), on)})[0] for on in (False, True)
    )
    for _ in nodes:
        expected = np.sin(expected)
    assert np.abs(exact - expected).max() < 1e-5 < np.abs(rounded - expected).max() < 1e-2
    assert used() - before < 512 << 20


@on_cuda
def test_a_job_whose_gpu_holds_nothing_runs_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setitem(session.CUDA_OPTIONS, "gpu_mem_limit", "4096")
    job = InProcessJob(tmp_path, model=conv_model(), data=write_conv_shards(tmp_path / "data"))
    manifest, _ = job.finish()
    assert (manifest.state, manifest.quality.sqnr_db > 30) == ("succeeded", True)
    assert any("runs on the CPU" in line for line in job.log)


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        RuntimeError("CUDA failure 2: out of memory ; GPU=0"),
        RuntimeError("CUBLAS failure 3: the resource allocation failed ; GPU=0"),
    ],
)
def test_a_step_that_fills_the_gpu_runs_again_on_the_cpu_and_only_once(tmp_path, monkeypatch, error):
    job = InProcessJob(tmp_path, model=conv_model(), data=write_conv_shards(tmp_path / "data"), method="max")
    job.run(until="sample")
    tried, fits = [], []

    def open_session(model, settings, **options):
        tried.append(settings.device)
        if settings.device not in fits:
            raise error
        return session.open_session(model, settings, **options)

    monkeypatch.setattr(probing, "open_session", open_session)
    monkeypatch.setattr(
        gpu_memory, "choose_device", lambda settings: "cpu" if settings.device == "cpu" else "cuda"
    )
    with pytest.raises(type(error)):
        job.advance()
    fits.append("cpu")
    job.advance()
    assert (tried, job.step.stage) == (["auto", "cpu"] * 2, "gate")


def test_only_that_step_of_the_search_leaves_the_gpu(tmp_path, monkeypatch):
    job = InProcessJob(tmp_path, model=conv_model(), data=write_conv_shards(tmp_path / "data"))
    devices = {}

    def open_session(model, settings, **options):
        devices[job.steps[-1]] = settings.device
        if job.steps[-1] == "tune" and settings.device != "cpu":
            raise MemoryError
        return session.open_session(model, settings, **options)

    monkeypatch.setattr(simulation, "open_session", open_session)
    monkeypatch.setattr(gpu_memory, "choose_device", lambda settings: "cuda")
    assert job.finish()[0].state == "succeeded"
    assert [step for step, where in devices.items() if where == "cpu"] == ["tune"]
