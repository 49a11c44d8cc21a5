from calibrant.manifest import Engine
from calibrant_workers.exports.triton import write_repositories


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
