import pytest

from calibrant.manifest import Engine
from calibrant_workers.exports.triton import write_repositories
from calibrant_workers.signature import TensorSpec
from tests.support.messages import lacks
from tests.support.models import parse_model
from tests.support.pipeline import run_job


def tensor(name, *shape, **traits):
    return TensorSpec(name=name, dtype="float32", shape=shape, **traits)


def engine(folder, version, precision="int8", runtime="tensorrt", built=True):
    return Engine(
        target=folder.partition("-")[0],
        gpu="gpu",
        state="succeeded" if built else "failed",
        path=folder if built else None,
        precision=precision,
        runtime=runtime,
        runtime_version=version,
        details={"profiles": [{}, {}]},
    )


def test_each_classic_version_gets_a_repository_keyed_by_capability():
    repositories = write_repositories(
        "net",
        [
            engine("sm70", "10.4.0", "fp16"),
            engine("sm75", "11.4.0.106"),
            engine("sm120", "11.4.0.106"),
            engine("sm75-fp16", "11.4.0.106", "fp16"),
            engine("sm86", "1.7.1.116", runtime="tensorrt-rtx"),
            engine("sm89", "11.4.0.106", built=False),
        ],
        [tensor("x", "N", 3)],
        [tensor("y", "N")],
    )
    assert repositories.plans == {
        "triton/10.4.0/net/1/sm70.plan": "sm70",
        "triton/11.4.0.106/net/1/sm75.plan": "sm75",
        "triton/11.4.0.106/net/1/sm120.plan": "sm120",
        "triton/11.4.0.106/net-fp16/1/sm75.plan": "sm75-fp16",
    }
    assert len(repositories.configs) == 3
    assert repositories.configs["triton/11.4.0.106/net/config.pbtxt"].decode().splitlines() == [
        'name: "net"',
        'platform: "tensorrt_plan"',
        'cc_model_filenames { key: "7.5" value: "sm75.plan" }',
        'cc_model_filenames { key: "12.0" value: "sm120.plan" }',
        'instance_group { kind: KIND_GPU profile: ["0", "1"] }',
    ]


@pytest.mark.parametrize(
    ("inputs", "output", "dims"),
    [
        ([tensor("x", "N", 3)], ["N", 5], None),
        ([tensor("x", 1, 3)], [1, 5], None),
        ([tensor("x", 8, 3)], [8, 5], ["[8, 3]"]),
        ([tensor("x", "N", 3)], ["boxes", 4], ["[-1, 3]"]),
        ([tensor("x", "time", "batch", 3)], ["time", "batch", 5], ["[-1, -1, 3]"]),
        ([tensor("x", "rows", 3, mixes_rows=True)], ["rows", 3], ["[-1, 3]"]),
        ([tensor("x", "N", 3), tensor("state", 2, "N", 7)], ["N", 5], ["[-1, 3]", "[2, -1, 7]"]),
        ([tensor("profiled", "T", "C")], [1], ["[-1, 80]"]),
    ],
)
def test_batching_is_off_unless_the_first_axis_of_everything_is_the_batch(inputs, output, dims):
    built = engine("sm75", "11").replace(
        details={"profiles": [{"profiled": {"min": [1, 80], "max": [9, 80]}}]}
    )
    (config,) = write_repositories("net", [built], inputs, [tensor("y", *output)]).configs.values()
    said = [
        f'input {{ name: "{each.name}" dims: {shape} }}'
        for each, shape in zip(inputs, dims or [], strict=False)
    ]
    assert config.decode().splitlines()[2:-1] == (["max_batch_size: 0", *said] if dims else [])


def test_a_plan_for_ampere_and_later_is_also_the_one_for_gpus_that_are_not_listed():
    portable = engine("sm86", "11").replace(details={"hardware_compatibility": "ampere_plus"})
    for built, line in (portable, 'default_model_filename: "sm86.plan"'), (engine("sm86", "11"), None):
        (config,) = write_repositories(
            "net", [built], [tensor("x", "N", 3)], [tensor("y", "N")]
        ).configs.values()
        assert next((each for each in config.decode().splitlines() if "default" in each), None) == line


@pytest.mark.parametrize(
    ("graph", "scalar"),
    [
        ("g (float[N,4] x, float gain) => (float[N,4] y) { y = Mul(x, gain) }", '"gain"'),
        ("g (float[N,4] x) => (float y) { y = ReduceSum<keepdims=0>(x) }", '"y"'),
    ],
)
def test_a_model_with_a_scalar_gets_the_reason_in_place_of_a_config_that_would_not_load(
    tmp_path, graph, scalar
):
    manifest, out = run_job(tmp_path, model=parse_model(graph), precision="fp16", exports=["triton"])
    (message,) = (each.message for each in manifest.warnings if each.code == "export_skipped")
    assert (lacks(message, "scalar", scalar), (out / "triton").exists()) == ([], False)
