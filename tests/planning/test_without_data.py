"""Jobs that take their scales from a cache, or their whole graph from an earlier job."""

import re
import shutil

import pytest

from calibrant_workers.exports.trt_cache import write_cache
from tests.support.models import conv_model, normal
from tests.support.pipeline import InProcessJob, calibrate, read_ranges, refusal, run_job

SHARD = {"x": normal(8, 16, 8, 8)}


def cache(tmp_path, **ranges):
    (tmp_path / "old.cache").write_bytes(write_cache(ranges, "8.6.1"))
    return tmp_path / "old.cache"


def test_a_partial_cache_reports_its_coverage(tmp_path):
    manifest, folder = run_job(
        tmp_path, model=conv_model(), calib=cache(tmp_path, x=4, gone=1), targets=["t4"]
    )
    (warning,) = (warning for warning in manifest.warnings if warning.code == "cache_coverage")

    assert (manifest.state, manifest.quality.measured, manifest.quality.quantized_layers) == (
        "succeeded",
        False,
        1,
    )
    assert re.search(r"old\.cache\D+1\D+2 tensors\D+1\D+2 entries", warning.message)
    assert manifest.provenance["calibration_cache"]["missing"] == ["r1"]
    assert read_ranges(folder)["x"]["amax"] == pytest.approx(4)


def test_a_tensor_whose_cached_scale_is_zero_stays_in_float(tmp_path):
    (tmp_path / "dead.cache").write_text("TRT-8601-EntropyCalibration2\nx: 3d010a14\nr1: 0\n")
    manifest, _ = run_job(tmp_path, model=conv_model(), calib=tmp_path / "dead.cache")

    assert manifest.quality.quantized_layers == 1
    assert manifest.provenance["calibration_cache"]["missing"] == ["r1"]


def test_with_a_cache_data_only_measures_quality(tmp_path):
    manifest, folder = calibrate(tmp_path, conv_model(), SHARD, calib=cache(tmp_path, x=5, r1=6))
    assert manifest.quality.sqnr_db > 28
    assert read_ranges(folder)["r1"]["amax"] == pytest.approx(6)


@pytest.mark.parametrize("name", ["other", "y"])
def test_a_cache_that_matches_no_tensor_to_quantize_is_refused(tmp_path, name):
    assert refusal(tmp_path, model=conv_model(), calib=cache(tmp_path, **{name: 1})).code == "cache_mismatch"


@pytest.mark.parametrize("profiles", [[], [{"x": "3x16x8x8"}]])
def test_a_build_only_job_takes_an_earlier_jobs_graph_quality_and_shapes(tmp_path, profiles):
    first, published = calibrate(tmp_path, conv_model(), SHARD, name="net", profiles=profiles)
    graph = (published / "model.int8-fp16.onnx").read_bytes()
    job = InProcessJob(tmp_path, model=f"job://{first.job}", targets=["t4"])
    job.run(until="assemble")
    shutil.rmtree(published)
    second, folder = job.finish()

    assert set(job.stages) == {"plan", "build", "assemble", "publish"}
    assert (second.state, second.name, second.quality) == ("succeeded", "net", first.quality)
    assert (folder / "model.int8-fp16.onnx").read_bytes() == graph
    assert second.engines[0].details["profiles"][0]["x"]["max"] == [3 if profiles else 8, 16, 8, 8]
    third, _ = run_job(tmp_path, model=f"job://{second.job}", targets=["t4"])
    assert third.engines[0].details["profiles"] == second.engines[0].details["profiles"]


def test_what_an_earlier_job_cannot_give_is_refused(tmp_path):
    passed = f"job://{calibrate(tmp_path, conv_model(), SHARD)[0].job}"
    strict = {"min_sqnr_db": 90}
    failed = f"job://{calibrate(tmp_path, conv_model(), SHARD, quality=strict)[0].job}"

    assert refusal(tmp_path, model="job://nothing").code == "not_found"
    assert refusal(tmp_path, model=failed).code == "quality_gate"
    assert refusal(tmp_path, model=passed, quality=strict).code == "quality_gate"
    precision = refusal(tmp_path, model=passed, precision="fp32")
    export = refusal(tmp_path, model=passed, exports=["trt-cache"])
    assert precision.code == export.code == "invalid_source"
    assert all(fact in precision.message for fact in ("fp32", "int8"))
    assert "cache export" in export.message
