"""reference.npz, and verifying engines on it, against the stand-in."""

import json
import subprocess
import sys

import numpy as np
import pytest

from calibrant.cli import main
from calibrant.store.folder import FolderStore
from calibrant.store.registry import Registry
from calibrant.system.settings import Settings
from calibrant_workers.engines.probe import this_host
from calibrant_workers.engines.reference import load_reference
from calibrant_workers.fleet.protocol import Verifying
from calibrant_workers.fleet.verifying import find_unverified, verify_job
from tests.support.classic.machines import equip
from tests.support.messages import lacks
from tests.support.models import conv_model, normal, parse_model, run_model
from tests.support.pipeline import calibrate, run_job

X = {"x": normal(40, 16, 8, 8)}
CLASSIC = {"runtime": "tensorrt", "targets": ["t4"]}


def classifier():
    model = parse_model("g (float[N,32] x) => (float[N,10] y) { y = MatMul(x, w) }", w=normal(32, 10, seed=1))
    x = normal(200, 32)
    return model, {"x": x, "labels": run_model(model, x=x)[0].argmax(1)}


def reference_in(out):
    return load_reference((out / "reference.npz").read_bytes())


def verify(capsys, out, *options):
    capsys.readouterr()
    status = main(["verify", str(out), "--json", *map(str, options)])
    return status, json.loads(capsys.readouterr().out)


@pytest.fixture
def trt(monkeypatch):
    return equip(monkeypatch)


def test_the_reference_is_a_few_samples_with_the_float_outputs_and_no_labels(tmp_path):
    model, data = classifier()
    _, out = calibrate(tmp_path, model, data)
    with np.load(out / "reference.npz") as arrays:
        assert {key.partition("/")[2] for key in arrays} == {"inputs/x", "outputs/y", "samples", "padding"}
    batches = reference_in(out)
    assert sum(len(batch.inputs["x"]) for batch in batches) == 16
    for batch in batches:
        assert (batch.inputs["x"][:, None] == data["x"]).all(2).any(1).all()
        np.testing.assert_allclose(batch.outputs["y"], run_model(model, **batch.inputs)[0], atol=1e-5)


def test_large_samples_are_fewer_even_where_the_batch_is_fixed(tmp_path, trt, capsys):
    model = parse_model("g (float[8,3,256,256] x) => (float[8,3,256,256] y) { y = Relu(x) }")
    _, out = calibrate(tmp_path, model, {"x": normal(8, 3, 256, 256)}, precision="fp32", **CLASSIC)
    assert (out / "reference.npz").stat().st_size < 4 << 20
    status, result = verify(capsys, out)
    assert (status, result["samples"]) == (0, 2)


def test_it_can_be_turned_off_and_then_an_engine_is_only_run(tmp_path, trt, capsys):
    manifest, out = calibrate(tmp_path, conv_model(), X, reference=False, **CLASSIC)
    assert "reference.npz" not in [file.path for file in manifest.files]
    status, result = verify(capsys, out)
    assert (status, result["samples"], result["sqnr_db"]) == (0, 0, None)
    trt.distort = lambda y, profile: y * np.nan
    assert "NaN" in verify(capsys, out)[1]["misses"][0]


def test_each_profile_gets_samples_of_its_own_and_is_judged_alone(tmp_path, trt, capsys):
    graph = "g (float[N,16,H,8] x) => (float[N,16,H,8] y) { y = Conv<pads=[1,1,1,1]>(x, w) }"
    profiles = [{"x": {"min": [1, 16, high, 8], "max": [4, 16, high, 8]}} for high in (4, 8)]
    shards = {"x": normal(40, 16, 4, 8)}, X
    _, out = calibrate(
        tmp_path, parse_model(graph, w=normal(16, 16, 3, 3)), *shards, profiles=profiles, **CLASSIC
    )
    assert {batch.inputs["x"].shape[2] for batch in reference_in(out)} == {4, 8}
    trt.distort = lambda y, profile: y * (0.5 if profile else 1)
    status, result = verify(capsys, out)
    assert (status, lacks(*result["misses"], "in profile 2", "6.0", "20 dB")) == (1, [])


@pytest.mark.parametrize(
    ("quality", "gain", "status"),
    [({}, 0.95, 0), ({}, 0.85, 1), ({"min_sqnr_db": 12}, 0.85, 0), ({"min_sqnr_db": 30}, 0.95, 1)],
)
def test_the_jobs_own_limit_applies_and_a_task_metric_asks_for_20_db(
    tmp_path, trt, capsys, quality, gain, status
):
    _, out = calibrate(tmp_path, *classifier(), quality=quality, **CLASSIC)
    trt.distort = lambda y, profile: y * gain
    assert verify(capsys, out, "--no-fp16")[0] == status


def test_a_list_is_kept_whole_and_compared_in_any_order(tmp_path, trt, capsys):
    graph = "g (float[N,6] x) => (int64[2,K] found) { r = Relu(x)  found = NonZero(r) }"
    _, out = calibrate(tmp_path, parse_model(graph), {"x": normal(20, 6)}, precision="fp32", **CLASSIC)
    trt.distort = lambda y, profile: y[:, ::-1]
    assert verify(capsys, out)[0] == 0
    trt.distort = lambda y, profile: y[:, ::2]
    assert verify(capsys, out)[0] == 1


def test_a_batch_whose_lengths_size_its_mask_is_neither_cut_nor_resized(tmp_path, trt, capsys):
    graph = """g (float[N,T] x, int64[N] lengths) => (float[N,T] y)
        <int64 start = {0}, int64 step = {1}, int64[1] one = {1}, float zero = {0}> {
        most = ReduceMax<keepdims=0>(lengths)  r = Range(start, most, step)  l = Unsqueeze(lengths, one)
        valid = Less(r, l)  y = Where(valid, x, zero) }"""
    shards = [{"x": normal(20, length), "lengths": [*[3] * 19, length]} for length in (6, 9, 12)]
    _, out = calibrate(tmp_path, parse_model(graph), *shards, precision="fp32", **CLASSIC)
    status, result = verify(capsys, out)
    assert (status, result["samples"]) == (0, 20)


def test_an_engine_with_other_inputs_or_for_another_machine_fails(tmp_path, trt, capsys):
    _, out = calibrate(tmp_path, conv_model(), X, **CLASSIC)
    other = calibrate(tmp_path, *classifier(), **CLASSIC)[1] / "engines/sm75/model.plan"
    status, result = verify(capsys, out, "--engine", other)
    assert (status, lacks(*result["misses"], "16, 8, 8]", "[1, 32]")) == (1, [])
    other.write_bytes(b"from another version")
    assert "calibrant download" in verify(capsys, out, "--engine", other)[1]["misses"][0]


def test_a_build_from_an_earlier_job_is_gated_on_its_reference(tmp_path, trt):
    earlier, out = calibrate(tmp_path, conv_model(), X, precision="int8")
    later, own = run_job(tmp_path, model=f"job://{earlier.job}", precision="int8", **CLASSIC)
    assert later.engines[0].details["execution"]["profiles"][0]["samples"] == 16
    assert (own / "reference.npz").read_bytes() == (out / "reference.npz").read_bytes()
    trt.distort = lambda y, profile: y * 0.5
    assert run_job(tmp_path, model=f"job://{earlier.job}", **CLASSIC)[0].error.code == "quality_gate"


@pytest.mark.parametrize(("crashes", "results"), [(0, [False]), (2, [False]), (3, [])])
def test_a_worker_records_a_miss_and_gives_up_an_engine_that_keeps_ending_it(tmp_path, trt, crashes, results):
    calibrate(tmp_path, conv_model(), X, name="net", builder={"execute": False}, **CLASSIC)
    store, machine = FolderStore(tmp_path / "store"), this_host().replace(tensorrt=trt.checked.__version__)
    assert find_unverified(machine.replace(tensorrt="10.13"), store) is None
    order = Verifying(machine=machine, worker="node-1", note=find_unverified(machine, store))
    trt.distort = lambda y, profile: sys.exit()
    for _ in range(crashes):
        with pytest.raises(SystemExit):
            verify_job(order, Settings(), store, bool)
    trt.distort = lambda y, profile: -y
    verify_job(order, Settings(), store, bool)
    assert [each.passed for each in Registry(store).model("net").summary().latest.verifications] == results
    assert find_unverified(machine, store) is None


def test_verifying_needs_nothing_beyond_the_runtime_extra():
    script = "import sys, calibrant.cli.verify, calibrant_workers.engines.proof; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"onnx", "onnx_ir", "onnxruntime", "PIL", "numba", "redis", "boto3", "psutil"}.isdisjoint(modules)


@pytest.mark.skipif(bool(this_host().gpu), reason="needs a machine with no GPU")
def test_without_a_gpu_it_says_so_before_asking_the_server(capsys):
    assert verify(capsys, "net@production")[1]["error"]["code"] == "no_gpu"
