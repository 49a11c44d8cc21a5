"""The stand-in, and so every call to TensorRT, is held to the real 8.6, 10.4 and 11.4 bindings."""

import ast
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from calibrant import runtime
from calibrant.manifest import Manifest
from calibrant.runtime.device import device_memory
from calibrant.runtime.runner import EngineRunner
from calibrant_workers import engines
from calibrant_workers.engines import self_test
from calibrant_workers.engines.inspection import layer_precisions
from calibrant_workers.engines.library import Library
from tests.support.classic.bindings import VERSIONS
from tests.support.messages import lacks
from tests.support.models import conv_profile, normal, parse_model
from tests.support.pipeline import InProcessJob

# What the source calls TensorRT's objects.
HOLDERS = {"trt", "builder", "network", "parser", "fault", "config", "bounds", "tensor", "cache", "runtime"}
HOLDERS |= {"_engine", "_context", "inspector", "engine", "context"}
RTX_ONLY = {
    "ComputeCapability",
    "num_compute_capabilities",
    "set_compute_capability",
    "create_runtime_config",
}
RTX_ONLY |= {"DynamicShapesKernelSpecializationStrategy", "dynamic_shapes_kernel_specialization_strategy"}
STRONG_ONLY = {"node_name", "node_operator", "get_tensor_profile_values"}
WEAK_ONLY = {
    "DataType",
    "ELEMENTWISE",
    "FLOAT",
    "dtype",
    "LayerType",
    "PLUGIN_V2",
    "get_layer",
    "node",
    "num_layers",
}


def names_in_source():
    names = set()
    for package, module in (
        (engines, "library"),
        (engines, "builder"),
        (runtime, "library"),
        (runtime, "runner"),
    ):
        for node in ast.walk(ast.parse(Path(package.__file__).with_name(f"{module}.py").read_text())):
            if isinstance(node, ast.Attribute) and node.attr not in ("__version__", "items", "on_host"):
                path = ast.unparse(node.value).split(".")
                if path[-1] in HOLDERS or "trt" in path[-2:]:
                    names.add(node.attr)
    return names


@pytest.mark.parametrize("version", VERSIONS)
def test_every_name_and_signature_is_in_the_real_bindings(tmp_path, worker, job, version):
    trt = worker(version, "NVIDIA A10", 86)
    (tmp_path / "plugins").mkdir()
    source = b"void setLoggerFinder(void *finder) {}"
    subprocess.run(
        ["cc", "-shared", "-xc", "-", "-o", tmp_path / "plugins/libmine.so"], input=source, check=True
    )
    graph = """
        g (float[N,16,8,8] x, int64[2] to) => (float[A,B] y, int64[4,K] found) {
            c = Conv<pads=[1,1,1,1]>(x, w)
            y = Reshape(c, to)
            found = NonZero(x)
        }"""
    builder = {
        "workspace_mib": 4096,
        "optimization_level": 5,
        "tactic_sources": ["edge_mask_convolutions", "jit_convolutions"],
        "hardware_compatibility": "ampere_plus",
        "plugins": ["libmine.so"],
    }
    profile = conv_profile(1, 2) | {"to": {"min": [1, 1024], "opt": [2, 1024], "max": [2, 1024]}}

    def run(model, **spec):
        running = InProcessJob(
            tmp_path, model=model, precision="fp32", runtime="tensorrt", targets=["a10"], **spec
        )
        running.settings = running.settings.replace(plugin_dir=tmp_path / "plugins")
        running.run()
        return Manifest.model_validate_json(running.store.read(f"jobs/{running.id}/manifest.json")).engines[0]

    pruned = normal(16, 16, 3, 3) * (np.arange(16) % 2 == 0).reshape(-1, 1, 1)
    engine = run(parse_model(graph, w=pruned), builder=builder, profiles=[profile, profile])
    assert (engine.state, engine.executed, engine.runtime_version) == (
        "succeeded",
        True,
        trt.checked.__version__,
    )
    config, real = trt.builds[0], trt.checked
    assert (config.workspace, config.builder_optimization_level) == (1 << 32, 5)
    sources = real.TacticSource
    assert config.tactic_sources == 1 << sources.EDGE_MASK_CONVOLUTIONS | 1 << sources.JIT_CONVOLUTIONS
    kind = "EXPLICIT_BATCH" if version == "8.6" else "STRONGLY_TYPED"
    assert (config.network_flags, config.flags) == (
        1 << getattr(real.NetworkDefinitionCreationFlag, kind),
        {"SPARSE_WEIGHTS"},
    )
    assert config.hardware_compatibility_level.name == "AMPERE_PLUS"
    assert trt.plugins == [str(tmp_path / "plugins/libmine.so")]

    custom = parse_model("g (float[2] x) => (float[2] y) { y = acme.Twirl(x) }")
    custom.opset_import.add(domain="acme", version=1)
    assert not lacks(run(custom, builder=builder).error.message, '"y_node"', "Twirl", "Plugin")
    assert "NumPy" in self_test.self_test("tensorrt")
    assert names_in_source() - RTX_ONLY - trt.checked.used == (STRONG_ONLY if version == "8.6" else WEAK_ONLY)


def test_tensorrt_rtx_compiles_its_kernels_before_an_engine_is_timed(monkeypatch, worker):
    trt = worker("rtx")
    plan = b"[]\n" + parse_model("g (float[2] x) => (float[2] y) { y = Neg(x) }").SerializeToString()
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", trt.checked)
    with device_memory() as memory, EngineRunner(Library("tensorrt-rtx"), plan, memory) as runner:
        runner.use_profile(0)
        assert runner.run({"x": np.float32([1, -2])})["y"].tolist() == [-1, 2]
        assert layer_precisions(runner) == {}
    assert trt.runtime_config.dynamic_shapes_kernel_specialization_strategy.name == "EAGER"


@pytest.mark.parametrize(
    "mistake",
    [
        lambda trt, builder: trt.IInt8EntropyCalibrator2,
        lambda trt, builder: builder.platform_has_fast_int8,
        lambda trt, builder: builder.create_network("strongly typed"),
        lambda trt, builder: builder.create_builder_config().set_timing_cache(b""),
        lambda trt, builder: builder.create_builder_config().set_memory_pool_limit(0, 1 << 20),
        lambda trt, builder: setattr(builder.create_builder_config(), "max_workspace_size", 1),
    ],
)
def test_the_check_catches_wrong_calls(worker, mistake):
    trt = worker("11.4").checked
    with pytest.raises(AssertionError, match=r"has no|fits none"):
        mistake(trt, trt.Builder(trt.ILogger()))
