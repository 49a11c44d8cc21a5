"""Real worker processes on a pretended V100: a driver that only names the card, and the stand-in TensorRT."""

from calibrant.manifest import Manifest
from calibrant.sources.boundary import Boundary
from tests.support.classic.machines import v100_with
from tests.support.messages import lacks
from tests.support.servers import wait_for


def test_a_v100_worker_with_tensorrt_10_5_does_not_start(fleet, tmp_path):
    worker = fleet.start("worker", environment=v100_with(tmp_path / "v100", "10.5.0"), device="cpu")
    assert worker.wait(60) == 1
    assert not lacks(worker.log.read_text(), "Tesla V100-SXM2-16GB", "10.5.0", "10.4")
    assert "Traceback" not in worker.log.read_text()


def test_a_pinned_build_waits_for_its_worker_and_says_so(fleet, tmp_path):
    real = {"stage_package": "calibrant_workers.pipeline.stages", "device": "cpu", "lease_seconds": 15}
    fleet.start_workers(**real)
    targets = [{"gpu": "v100", "runtime": "tensorrt", "version": "10.4"}, "rtx3080"]
    job = fleet.submit(fleet.upload_conv_job(tmp_path, shards=1, targets=targets))
    wait_for(
        lambda: "sm70 GPU (v100) and classic TensorRT 10.4" in str(fleet.ledger.get(job).waiting_for), 120
    )

    fleet.start_workers(
        1, "--queues", "build.tensorrt.sm70", environment=v100_with(tmp_path / "v100", "10.4.0"), **real
    )
    assert fleet.wait(job).state == "succeeded"
    engines = Manifest.model_validate_json(fleet.read(job, "manifest.json")).engines
    assert [(engine.runtime, engine.executed) for engine in engines] == [
        ("tensorrt", True),
        ("tensorrt-rtx", False),
    ]
    assert engines[0].details["environment"]["gpu"]["name"] == "Tesla V100-SXM2-16GB"
    assert [item.key for item in fleet.store.list("timing-caches/")] == [
        "timing-caches/tesla-v100-sxm2-16gb/10.4.0-linux-x86_64"
    ]

    team = Boundary(token="search-ci", names=["search-*"])
    spec = fleet.upload_conv_job(tmp_path, shards=1, targets=targets[:1])
    assert fleet.wait(fleet.ledger.submit(spec, boundary=team)[0].id).state == "succeeded"
    shared, own = (item.key for item in fleet.store.list("timing-caches/"))
    assert own == f"{shared}-{team.cache_scope}"
