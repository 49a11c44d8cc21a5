"""From a job to a promoted alias, `Engine` and `calibrant verify`, with a real server and a real worker.

Each test runs on a pretended V100 with the stand-in, and with classic TensorRT where there is a GPU.
"""

import importlib.util
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from calibrant import CalibrantError, Client
from calibrant.runtime import Engine
from calibrant.runtime.device import device_memory
from calibrant_workers.engines.probe import this_host
from tests.support.classic.host_cuda import host_cupy
from tests.support.classic.machines import V100, equip, v100_with
from tests.support.fleet import Fleet, calibrant_command
from tests.support.generative import (
    decoder,
    encoder_decoder,
    language_model,
    logits_of,
    write_clips,
    write_texts,
)
from tests.support.messages import lacks
from tests.support.models import conv_model, normal, parse_model, run_model, sqnr_db, write_conv_shards
from tests.support.servers import RedisServer

GPU = this_host().gpu
on_a_gpu = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (GPU and importlib.util.find_spec("tensorrt")), reason="needs TensorRT and a GPU"),
]
PROFILES = [{"x": {"min": [low, 16, 8, 8], "max": [high, 16, 8, 8]}} for low, high in ((1, 2), (4, 12))]
PAIR = normal(2, 16, 8, 8)
SELECTING = "g (float[N,6] x) => (int64[2,K] found, float[N,6] y) { found = NonZero(x)  y = Neg(x) }"


class Site:
    """Each model is built when a test first asks for it."""

    def __init__(self, folder, client, is_real, environment):
        self.folder, self.client, self.is_real, self.environment = folder, client, is_real, environment
        self.card = GPU.name if is_real else V100

    def publish(self, name, model, execute=True, **spec):
        (path := self.folder / f"{name}.onnx").write_bytes(model.SerializeToString())
        builder = {"optimization_level": 1, "execute": execute}
        return self.client.run(
            path, runtime="tensorrt", targets=[self.card], builder=builder, timeout=200, **spec
        )

    def calibrate(self, name, seed, **spec):
        data = str(write_conv_shards(self.folder / name))
        options = {"data": data, "method": "max", "precision": "int8", "profiles": PROFILES}
        return self.publish(name, conv_model(seed), **options | spec)

    @cached_property
    def conv(self):
        return self.calibrate("conv", 0, promote="production")

    @cached_property
    def other(self):
        return self.calibrate("other", 50, execute=False)

    @cached_property
    def selecting(self):
        profiles = [{"x": {"min": [1, 6], "max": [4, 6]}}]
        return self.publish("selecting", parse_model(SELECTING), precision="fp32", profiles=profiles)

    @cached_property
    def parts(self):
        model, data = encoder_decoder(self.folder / "parts"), write_clips(self.folder / "clips")
        return self.client.run(model, data=str(data), promote="production", **self._in_fp16)

    @cached_property
    def decoder(self):
        model, data = language_model(self.folder / "decoder"), write_texts(self.folder / "texts.txt")
        return self.client.run(model, data=str(data), **self._in_fp16)

    @property
    def _in_fp16(self):
        return {"runtime": "tensorrt", "targets": [self.card], "precision": "fp16", "timeout": 200}

    def load(self, reference):
        getattr(self, reference.partition("@")[0])
        return Engine.load(reference, client=self.client)

    def verify(self, *arguments):
        command = calibrant_command("verify", *arguments, "--json")
        done = subprocess.run(command, env=os.environ | self.environment, capture_output=True, text=True)
        print(done.stderr)
        return done.returncode, json.loads(done.stdout)


@pytest.fixture(scope="module", params=["stand-in", pytest.param("gpu", marks=on_a_gpu)])
def site(request, tmp_path_factory):
    folder, is_real = tmp_path_factory.mktemp("site"), request.param == "gpu"
    (folder / "tokens.yaml").write_text("tokens: [{name: ada, token: secret, scopes: [submit, promote]}]")
    real = {"stage_package": "calibrant_workers.pipeline.stages", "device": "cpu", "lease_seconds": 9}
    with (
        pytest.MonkeyPatch.context() as patch,
        RedisServer(folder / "redis") as redis,
        Fleet(folder, redis.url, tokens_file=folder / "tokens.yaml", **real) as fleet,
    ):
        environment = {} if is_real else v100_with(folder / "v100", "10.4.0")
        if not is_real:
            equip(patch, "10.4", V100, 70)
            patch.setitem(sys.modules, "cupy", host_cupy(sys.modules["pycuda.driver"]))
        worker, url = fleet.start("worker", environment=environment), fleet.start_server().url
        environment |= {"CALIBRANT_URL": url, "CALIBRANT_TOKEN": "secret"}
        with Client(url, "secret") as client:
            yield Site(folder, client, is_real, environment)
        print(worker.log.read_text()[-6000:])


@pytest.fixture(params=["cupy", "torch"])
def library(request, site):
    """How to put an array on the GPU, fetch it back, and tell its address."""
    if request.param == "cupy":
        put = sys.modules.get("cupy") or pytest.importorskip("cupy")
        return SimpleNamespace(
            put=put.asarray, get=lambda each: each.get(), address=lambda each: each.data.ptr
        )
    if not site.is_real:
        pytest.skip("torch has no stand-in")
    torch = pytest.importorskip("torch")
    return SimpleNamespace(
        put=lambda array: torch.from_numpy(array).cuda(),
        get=lambda each: each.cpu().numpy(),
        address=lambda each: each.data_ptr(),
    )


def is_right(x, y):
    return y.shape == x.shape and sqnr_db(run_model(conv_model(), x=np.float32(x))[0], y) > 25


def address_of(engine, name):
    return engine._runner._context.get_tensor_address(name)


def test_an_alias_is_loaded_and_each_batch_goes_to_its_profile(site):
    with site.load("conv@production") as engine:
        assert engine.published.job == site.conv.job
        assert [each["x"].max[0] for each in engine.profiles] == [2, 12]
        for batch in (1, 12, 2, 2, 4):
            x = normal(batch, 16, 8, 8, seed=batch)
            assert is_right(x, engine(x=x)["y"])
        assert is_right(x, engine(np.float64(x))["y"])
        with ThreadPoolExecutor(4) as pool:
            batches = [normal(1 + seed % 2, 16, 8, 8, seed=seed) for seed in range(8)]
            assert all(map(is_right, batches, (each["y"] for each in pool.map(engine, batches))))


@pytest.mark.parametrize("shape", [(3, 16, 8, 8), (13, 16, 8, 8), (2, 8, 8, 16), (16, 8, 8)])
def test_a_shape_that_no_profile_takes_is_refused_with_those_that_are(site, shape):
    with site.load("conv@production") as engine:
        with pytest.raises(CalibrantError) as raised:
            engine(x=normal(*shape))
        assert raised.value.code == "input_mismatch"
        assert not lacks(raised.value.message, str(list(shape)), "[2, 16, 8, 8]", "[4, 16, 8, 8]")
        assert is_right(PAIR, engine(x=PAIR)["y"])


def test_device_arrays_are_read_and_written_where_they_lie(site, library):
    first, second = normal(4, 16, 8, 8), normal(4, 16, 8, 8, seed=1)
    with site.load("conv@production") as engine:
        y = engine(x=(x := library.put(first)))["y"]
        assert (address_of(engine, "x"), address_of(engine, "y")) == (library.address(x), library.address(y))
        later = engine(x=library.put(second))["y"]
        strided = engine(x=library.put(np.float64(first))[::2])["y"]
        shifted = engine(x=library.put(np.append(np.float32(0), first))[1:].reshape(first.shape))["y"]
    assert type(y) is type(x)
    for given, result in (first, y), (second, later), (first[::2], strided), (first, shifted):
        assert is_right(given, library.get(result))


def test_any_array_with_the_cuda_array_interface_is_read_where_it_lies(site):
    x = normal(2, 16, 8, 8)
    with site.load("conv@production") as engine, device_memory() as memory:
        described = {"shape": x.shape, "typestr": "<f4", "data": (memory.upload("x", x), False), "version": 3}
        assert is_right(x, engine(x=SimpleNamespace(__cuda_array_interface__=described))["y"])
        assert address_of(engine, "x") == described["data"][0]
        with pytest.raises(CalibrantError, match="float32 in row-major"):
            engine(x=SimpleNamespace(__cuda_array_interface__=described | {"strides": (4, 8, 128, 1024)}))


def selections():
    some = np.float32([[0, 2, 0, 0, 1, 0]])
    return [some, np.ones((1, 6), "f"), np.zeros((1, 6), "f"), some.repeat(4, 0), some]


def test_an_output_has_the_shape_that_the_data_gives_it(site):
    with site.load("selecting") as engine:
        for x in selections():
            outputs = engine(x=x)
            np.testing.assert_array_equal(outputs["found"], np.nonzero(x))
            np.testing.assert_array_equal(outputs["y"], -x)


def test_so_has_one_on_the_device(site, library):
    with site.load("selecting") as engine:
        found = [engine(x=library.put(x))["found"] for x in selections()]
    for x, each in zip(selections(), found, strict=True):
        np.testing.assert_array_equal(library.get(each), np.nonzero(x))


def test_a_file_is_loaded_and_a_foreign_one_says_what_to_fetch(site, tmp_path):
    site.client.download_engine(site.conv.name, site.card, path := tmp_path / "conv.plan")
    assert is_right(PAIR, Engine.load(path)(x=PAIR)["y"])
    path.write_bytes(b"from another version" * 100)
    with pytest.raises(CalibrantError) as raised:
        Engine.load(path)
    (built,) = site.conv.engines
    assert raised.value.code == "wrong_engine"
    assert not lacks(
        raised.value.message, site.card, "calibrant download", f"--version {built.runtime_version}"
    )


def test_verify_passes_and_then_fails_for_an_engine_of_another_model(site, tmp_path):
    (built,) = site.conv.engines
    status, passed = site.verify("conv@production")
    assert (status, passed["passed"], passed["recorded"], passed["samples"]) == (0, True, True, 16)
    assert passed["sqnr_db"] == pytest.approx(built.details["execution"]["sqnr_db"], abs=2)
    assert min(passed["latency_ms"], passed["speedup"]) > 0

    site.client.download_engine(site.other.name, site.card, path := tmp_path / "other.plan")
    status, failed = site.verify("conv@production", "--engine", path)
    assert (status, failed["passed"], failed["recorded"], failed["sqnr_db"] < 3) == (1, False, False, True)

    ((recorded,),) = (each.verifications for each in site.client.versions("conv"))
    assert (recorded.passed, recorded.gpu, recorded.submitted_by) == (True, site.card, "ada")
    assert (recorded.runtime_version, bool(recorded.driver)) == (built.runtime_version, site.is_real)


def test_a_worker_verifies_what_was_not_run_and_a_promotion_waits_for_that(site):
    assert not site.other.engines[0].executed
    assert site.client.promote("other", site.other.job, require_verified=True, timeout=150).number == 1
    ((result,),) = (each.verifications for each in site.client.versions("other"))
    assert (result.passed, result.gpu, result.samples) == (True, site.card, 16)
    assert result.submitted_by.startswith("worker ")
    assert result.speedup > 0


def test_the_manuals_greedy_loop_continues_a_text_as_the_float_model_does(site):
    page, example = (Path(__file__).parents[2] / "docs/releases.md").read_text(), {}
    exec(re.search(r"(?s)### A greedy loop.*?```python\n(.*?)```", page)[1], example)
    tokens = [7, 12, 9]
    for _ in range(6):
        tokens.append(int(logits_of(decoder(), tokens)[-1].argmax()))
    assert site.decoder.engines[0].executed
    assert example["greedy"](site.load("decoder"), tokens[:3], end=-1, most=6) == tokens[3:]
    assert site.verify("decoder")[0] == 0


def test_a_models_parts_come_in_one_download_and_are_loaded_and_verified_by_name(site, tmp_path):
    names = [each.part for each in site.parts.engines]
    command = calibrant_command("download", "parts@production", "--gpu", site.card, "--out", tmp_path)
    subprocess.run(command, env=os.environ | site.environment, check=True)
    assert sorted(each.name for each in tmp_path.iterdir()) == sorted(f"{name}.plan" for name in names)
    chosen = site.client.download_engine("parts", site.card, tmp_path / "step.plan", part=names[2])
    assert (tmp_path / "step.plan").read_bytes() == (tmp_path / f"{chosen.part}.plan").read_bytes()
    assert (
        "encoder_hidden_states" in Engine.load("parts@production", part=names[1], client=site.client).inputs
    )
    status, result = site.verify("parts@production", "--part", names[2])
    assert (status, result["recorded"], result["samples"] > 0) == (0, True, True)
    refused = {
        "ambiguous_part": lambda: site.load("parts"),
        "not_found": lambda: Engine.load("parts", part="other", client=site.client),
    }
    for code, call in refused.items():
        with pytest.raises(CalibrantError) as raised:
            call()
        assert raised.value.code == code
