"""What the chart renders."""

import base64

import pytest

import calibrant
from calibrant.hardware.machine import Gpu, Machine
from calibrant.jobs.database import key
from calibrant.system.settings import Settings
from tests.support.kubernetes import CHART, EVERYTHING, ROOT, HelmError, helm, pods, render


@pytest.fixture(scope="module")
def default():
    return render()


@pytest.fixture(scope="module")
def everything():
    return render(**EVERYTHING)


def container(pod):
    return pod["spec"]["containers"][0]


def queues(pod):
    command = container(pod)["command"]
    return command[command.index("--queues") + 1].split(",")


def pinned(image, package):
    lines = (ROOT / "requirements" / f"image-{image}.txt").read_text().split()
    return dict(line.split("==") for line in lines)[package]


def test_the_chart_lints():
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, values=EVERYTHING)


@pytest.mark.parametrize(
    ("pool", "major", "minor", "image"),
    [("v100", "7", "0", "v100"), ("t4", "7", "5", "gpu"), ("rtx30", "8", "6", "gpu")],
)
def test_each_default_pool_gets_its_own_gpu(default, pool, major, minor, image):
    pod = pods(default)[f"gpu-{pool}"]
    assert pod["spec"]["nodeSelector"] == {
        "nvidia.com/gpu.compute.major": major,
        "nvidia.com/gpu.compute.minor": minor,
    }
    assert pod["spec"]["tolerations"][0]["key"] == "nvidia.com/gpu"
    assert container(pod)["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert container(pod)["image"] == f"calibrant-{image}:{calibrant.__version__}"
    assert f"build.tensorrt.sm{major}{minor}" in queues(pod)


def test_a_new_gpu_is_two_lines_and_the_cpu_calibrates_only_when_no_gpu_does(default):
    added = pods(
        render(gpuPools=[{"name": "h100", "computeCapability": 9.0}], image={"registry": "r.example/ml"})
    )
    assert queues(added["gpu-h100"]) == ["calibrate", "build.tensorrt.sm90"]
    assert added["gpu-h100"]["spec"]["nodeSelector"]["nvidia.com/gpu.compute.minor"] == "0"
    assert container(added["gpu-h100"])["image"].startswith("r.example/ml/calibrant-gpu:")
    assert queues(added["cpu"]) == queues(pods(default)["cpu"]) == ["control", "build.tensorrt-rtx"]
    for idle in ([], [{"name": "l4", "computeCapability": "8.9", "replicas": 0}]):
        assert "calibrate" in queues(pods(render(gpuPools=idle))["cpu"])


def test_every_pod_is_unprivileged_and_every_lasting_one_is_probed(everything):
    found = pods(everything)
    assert set(found) == {"api", "redis", "cpu", "gpu-v100", "gpu-t4", "gpu-rtx30", "retention", "test"}
    for component, pod in found.items():
        assert pod["spec"]["securityContext"]["runAsNonRoot"] is True
        assert container(pod)["securityContext"]["readOnlyRootFilesystem"] is True
        if component not in ("retention", "test"):
            assert "livenessProbe" in container(pod)
            assert pod["spec"]["terminationGracePeriodSeconds"] >= 30


def test_every_variable_is_a_real_setting(everything):
    names = set(everything["ConfigMap", "calibrant-settings"]["data"])
    names |= {variable["name"] for pod in pods(everything).values() for variable in container(pod)["env"]}
    ours = {name.removeprefix("CALIBRANT_").lower() for name in names if name.startswith("CALIBRANT_")}
    assert ours - set(Settings.model_fields) == set()


def test_the_api_always_has_a_token_and_no_worker_does(default):
    secret = base64.b64decode(default["Secret", "calibrant-auth"]["data"]["token"])
    assert len(secret) >= 32
    for objects, name in [(default, "calibrant-auth"), (render(auth={"existingSecret": "mine"}), "mine")]:
        (token,) = [v for v in container(pods(objects)["api"])["env"] if v["name"] == "CALIBRANT_TOKEN"]
        assert token["valueFrom"]["secretKeyRef"] == {"name": name, "key": "token", "optional": False}
        assert "TOKEN" not in str(pods(objects)["cpu"])


def test_keda_watches_exactly_the_queues_that_each_image_serves(everything):
    def gpu(capability):
        return Gpu(name="gpu", capability=capability, memory_mib=1, cuda_version="13.0")

    for component, machine in {
        "cpu": {"tensorrt_rtx": pinned("cpu", "tensorrt-rtx")},
        "gpu-v100": {"gpu": gpu(70), "tensorrt": pinned("v100", "tensorrt-cu12")},
        "gpu-t4": {"gpu": gpu(75), "tensorrt": pinned("gpu", "tensorrt-cu13")},
    }.items():
        served = {
            *queues(pods(everything)[component]),
            *Machine(os="linux", architecture="", **machine).queues,
        }
        scaler = everything["ScaledObject", f"calibrant-{component}"]["spec"]
        assert {t["metadata"]["listName"] for t in scaler["triggers"]} == {
            key("queue", name) for name in served
        }
        assert scaler["minReplicaCount"] == 0
        assert "replicas" not in everything["Deployment", scaler["scaleTargetRef"]["name"]]["spec"]


def test_an_external_redis_and_bucket_leave_nothing_stateful():
    objects = render(
        redis={"external": {"host": "redis.example", "username": "ml", "database": 2, "tls": True}},
        store={"url": "s3://bucket/prefix"},
        settings={"CALIBRANT_MAX_SHARDS": 2_000_000, "CALIBRANT_ALLOWED_SOURCES": ["s3://a/", "s3://b/"]},
        **EVERYTHING,
    )
    assert not {"StatefulSet", "PersistentVolumeClaim", "TriggerAuthentication"} & {
        kind for kind, _ in objects
    }
    settings = objects["ConfigMap", "calibrant-settings"]["data"]
    assert settings["CALIBRANT_REDIS_URL"] == "rediss://ml@redis.example:6379/2"
    assert settings["CALIBRANT_MAX_SHARDS"] == "2000000"
    assert settings["CALIBRANT_ALLOWED_SOURCES"] == "s3://a/,s3://b/"


def test_sentinel_and_a_private_authority_reach_every_pod_and_keda():
    external = {"host": "main", "sentinels": ["a:26379", "b:26379"], "sentinelPasswordKey": "watchers"}
    redis = {"existingSecret": "ours", "external": external | {"tls": True, "caSecret": "authority"}}
    objects = render(redis=redis, **EVERYTHING)
    settings = objects["ConfigMap", "calibrant-settings"]["data"]
    assert settings["CALIBRANT_REDIS_URL"] == "rediss://main/0?ssl_ca_certs=/redis-ca/ca.crt"
    assert settings["CALIBRANT_REDIS_SENTINELS"] == "a:26379,b:26379"
    for pod in (each["spec"] for each in pods(objects).values()):
        (container,) = pod["containers"]
        variables = {each["name"]: each.get("valueFrom") for each in container["env"]}
        assert variables["CALIBRANT_REDIS_SENTINEL_PASSWORD"]["secretKeyRef"] == {
            "name": "ours",
            "key": "watchers",
        }
        assert {"name": "redis-ca", "mountPath": "/redis-ca", "readOnly": True} in container["volumeMounts"]
        assert [v["secret"]["secretName"] for v in pod["volumes"] if v["name"] == "redis-ca"] == ["authority"]
    trigger = objects["ScaledObject", "calibrant-cpu"]["spec"]["triggers"][0]
    assert trigger["type"] == "redis-sentinel"
    assert (trigger["metadata"]["addresses"], trigger["metadata"]["sentinelMaster"]) == (
        "a:26379,b:26379",
        "main",
    )
    secrets = objects["TriggerAuthentication", trigger["authenticationRef"]["name"]]["spec"][
        "secretTargetRef"
    ]
    assert [each["parameter"] for each in secrets] == ["password", "sentinelPassword", "ca"]


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"redis": {"external": {"sentinels": ["a:26379"]}}}, "primary's name"),
        ({"redis": {"external": {"host": "a", "caSecret": "b"}}}, "needs redis.external.tls"),
        ({"gpupools": []}, "gpupools"),
        ({"gpuPools": [{"name": "l4"}]}, "computeCapability"),
        ({"gpuPools": [{"name": "l4", "computeCapability": 89}]}, "computeCapability"),
        ({"gpuPools": [{"name": "l4", "computeCapability": "8.9"}] * 2}, "two pools.* l4"),
        (
            {"gpuPools": [{"name": "a", "computeCapability": 8.9, "queues": ["build.tensorrt.sm75"]}]},
            "cannot serve",
        ),
        ({"auth": {"token": " "}}, "token"),
        ({"store": {"url": "bucket/prefix"}}, "store/url"),
        ({"podSecurityContext": {"runAsNonRoot": False}}, "runAsNonRoot"),
    ],
)
def test_wrong_values_are_refused(values, reason):
    with pytest.raises(HelmError, match=reason):
        render(**values)


def test_named_tokens_reach_the_api_alone_and_restart_nothing(default):
    named = render(auth={"tokens": [{"name": "ci", "token": "t", "scopes": ["submit"], "names": ["a-*"]}]})
    assert pods(named) == pods(default)
    assert [name for name, pod in pods(named).items() if "tokens.yaml" in str(pod)] == ["api"]
    own = render(auth={"existingTokensSecret": "mine"})
    assert pods(own)["api"]["spec"]["volumes"][-1]["secret"] == {"secretName": "mine"}
    assert not [name for _, name in own if name.endswith("-tokens")]
    with pytest.raises(HelmError, match="scopes"):
        render(auth={"tokens": [{"name": "ci", "token": "t", "scopes": ["admin"]}]})
