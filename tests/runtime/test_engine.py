"""`Engine` against the stand-in, held to each version's real bindings."""

import gc
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import engine_call
from calibrant import CalibrantError
from calibrant.runtime import Engine
from tests.support.api import engine as published
from tests.support.api import publish
from tests.support.classic.bindings import VERSIONS
from tests.support.classic.host_cuda import host_cupy
from tests.support.classic.machines import equip
from tests.support.messages import lacks
from tests.support.models import parse_model
from tests.support.pipeline import run_job

TEXT = """
    g (int64[N,T] input_ids, int64[N,T] attention_mask) => (float[N,T] logits) {
        masked = Mul(input_ids, attention_mask)
        logits = Cast<to=1>(masked)
    }"""
IDS, MASK = [[101, 2307, 102]], [[1, 1, 0]]


def lengths(usual, most):
    return {"input_ids": {"min": [1, 1], "opt": [1, usual], "max": [4, most]}}


@pytest.fixture
def build(tmp_path, monkeypatch):
    def build(version="10.4", profiles=None):
        trt = equip(monkeypatch, version)
        options = {"precision": "fp32", "runtime": "tensorrt", "profiles": profiles or [lengths(8, 8)]}
        _, out = run_job(tmp_path, model=parse_model(TEXT), targets=["t4"], **options)
        return trt, out / "engines/sm75/model.plan"

    return build


@pytest.mark.parametrize("version", VERSIONS)
def test_the_manuals_example_runs(api, build, version):
    trt, plan = build(version)
    own = published(runtime_version=trt.checked.__version__)
    job = publish(api.store, name="sst2", engines=[own], files={own.path: plan.read_bytes()}).job
    api.client.promote("sst2", job)
    page = (Path(__file__).parents[2] / "docs" / "releases.md").read_text()
    exec(page.partition("## Load an engine")[2].partition("```python")[2].partition("```")[0], names := {})
    assert names["logits"].tolist() == [[101, 2307, 102]]


def test_inputs_go_by_order_name_or_mapping_and_memory_is_given_back(build):
    engine, live = Engine.load(str(build()[1])), sys.modules["pycuda.driver"].live
    named = {"input_ids": IDS, "attention_mask": np.bool_(MASK)}
    for outputs in engine(IDS, MASK), engine(IDS, attention_mask=MASK), engine(named), engine(**named):
        assert outputs["logits"].tolist() == [[101, 2307, 0]]
    assert (engine.inputs["input_ids"].dtype, engine.outputs["logits"].shape) == (np.int64, (-1, -1))
    assert live
    del engine
    gc.collect()
    assert not live


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda engine: engine(IDS), ["given input_ids,", "takes input_ids, attention_mask"]),
        (lambda engine: engine(IDS, MASK, token_type_ids=MASK), ["token_type_ids"]),
        (lambda engine: engine(IDS, MASK, MASK), ["one more"]),
        (lambda engine: engine(IDS, MASK, input_ids=IDS), ["input_ids, attention_mask, input_ids"]),
        (lambda engine: engine([[0.5, 1, 2]], MASK), ['"input_ids" takes int32', "float64"]),
        (lambda engine: engine([[2**40, 1, 2]], MASK), ['"input_ids" takes int32', "int64"]),
        (lambda engine: engine([[1], [1, 2]], MASK), ['"input_ids" is not an array']),
        (lambda engine: engine(["good"], MASK), ['"input_ids" is not an array']),
        (lambda engine: engine([[1] * 9], [[1] * 9]), ["[1, 9]", "[1, 1] to [4, 8]"]),
        (lambda engine: engine(IDS, [[1, 1]]), ["refused", "[1, 3]", "[1, 2]"]),
    ],
)
def test_inputs_that_do_not_fit_are_refused_and_do_no_harm(build, call, words):
    with Engine.load(build("8.6")[1]) as engine:
        engine(IDS, MASK)
        with pytest.raises(CalibrantError) as raised:
            call(engine)
        assert (raised.value.code, lacks(raised.value.message, *words)) == ("input_mismatch", [])
        assert engine(IDS, MASK)["logits"].tolist() == [[101, 2307, 0]]
    with pytest.raises(CalibrantError, match="closed"):
        engine(IDS, MASK)


def test_of_several_profiles_the_one_tuned_for_the_nearest_shape_runs(build):
    trt, plan = build(profiles=[lengths(64, 64), lengths(4, 64)])
    engine, trt.runs[:] = Engine.load(plan), []
    for length in 3, 60, 5:
        engine(np.ones((1, length), int), np.ones((1, length), int))
    assert [profile for profile, _ in trt.runs] == [1, 0, 1]


@pytest.mark.parametrize("part", [None, "encoder_model"])
def test_an_alias_with_no_engine_for_this_machine_says_what_there_is_and_how_to_build_one(
    api, monkeypatch, part
):
    equip(monkeypatch, "11.4")
    api.client.promote("net", publish(api.store, engines=[published("t4"), published("l4")]).job)
    with pytest.raises(CalibrantError) as raised:
        Engine.load("net@production", part=part)
    assert raised.value.code == "no_engine"
    advice = "calibrant rebuild net@production --add-target t4 --runtime tensorrt --version 11.4"
    assert not lacks(raised.value.message, "10.4.0.26", advice)


def test_the_benchmark_times_each_kind_of_call(build, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(build("8.6")[1]), "--batch", "4", "--calls", "3"])
    monkeypatch.setitem(sys.modules, "cupy", host_cupy(sys.modules["pycuda.driver"]))
    engine_call.main()
    assert not lacks(capsys.readouterr().out, "Tesla T4", "bare engine", "1.000", "CuPy", "NumPy out")


def test_a_gpu_that_is_not_there_is_one_error(build):
    with pytest.raises(CalibrantError, match="number 3") as raised:
        Engine.load(build()[1], device=3)
    assert raised.value.code == "no_gpu"
