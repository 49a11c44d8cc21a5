"""The chart, installed in a real API server, which validates what `helm lint` does not."""

import pytest

from tests.support.kubernetes import CHART, EVERYTHING, HelmError, api_server, helm, pods, render
from tests.support.servers import wait_for

pytestmark = pytest.mark.xdist_group("kubernetes")

CUSTOM_KINDS = [
    ("keda.sh", "v1alpha1", "ScaledObject"),
    ("keda.sh", "v1alpha1", "TriggerAuthentication"),
    ("monitoring.coreos.com", "v1", "ServiceMonitor"),
]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as (client, kubeconfig):
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        client.post(
            "/api/v1/namespaces", json={"metadata": {"name": "ml", "labels": labels}}
        ).raise_for_status()
        for group, version, kind in CUSTOM_KINDS:
            define(client, group, version, kind)

        def install(release, **values):
            options = ["--namespace", "ml", "--install"]
            return helm("upgrade", release, CHART, *options, values=values, kubeconfig=kubeconfig)

        client.install = install
        yield client


def define(client, group, version, kind):
    """With no schema: the real ones belong to KEDA and Prometheus, so these objects' fields go unchecked."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    plural = f"{kind.lower()}s"
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
    }
    definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
    client.post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", json=definition).raise_for_status()
    wait_for(lambda: client.get(f"/apis/{group}/{version}/{plural}").is_success)


def secrets(client, release):
    return [
        client.get(f"/api/v1/namespaces/ml/secrets/{release}-{n}").json()["data"] for n in ("auth", "redis")
    ]


def test_the_defaults_install_and_an_upgrade_keeps_the_generated_secrets(cluster):
    assert "calibrant submit model.onnx" in cluster.install("calibrant")
    generated = secrets(cluster, "calibrant")
    cluster.install("calibrant", **EVERYTHING)
    assert secrets(cluster, "calibrant") == generated


def test_every_pod_meets_the_restricted_standard_under_the_longest_names(cluster):
    release = "r" * 53
    values = EVERYTHING | {
        "gpuPools": [{"name": "p" * 20, "computeCapability": "8.9", "nodeSelector": {"spot": "true"}}],
        "ingress": {"enabled": True, "className": "nginx", "tlsSecret": "tls"},
        "networkPolicy": {"enabled": True, "apiFrom": [{"ipBlock": {"cidr": "10.0.0.0/8"}}]},
        "image": {"pullSecrets": ["registry"]},
    }
    cluster.install(release, **values)

    def admit(pod):
        pod = {"metadata": {"name": "trial"}, "spec": pod["spec"]}
        return cluster.post("/api/v1/namespaces/ml/pods?dryRun=All&fieldValidation=Strict", json=pod)

    templates = pods(render(release, **values))
    templates["redis"]["spec"]["volumes"] = [{"name": "data", "emptyDir": {}}]  # Its controller adds this.
    for pod in templates.values():
        assert (answer := admit(pod)).is_success, answer.text
    del pod["spec"]["securityContext"]["seccompProfile"]
    assert "violates PodSecurity" in admit(pod).text


def test_the_server_refuses_what_rendering_lets_through(cluster):
    values = {"retention": {"enabled": True, "schedule": "nightly"}}
    render(**values)
    with pytest.raises(HelmError, match="schedule"):
        cluster.install("mistaken", **values)
