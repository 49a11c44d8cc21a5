"""The chart's own commands, environments and probes, as local processes, with a job passed through them."""

import base64
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from calibrant import Client
from calibrant.system.tether import tethered
from tests.support.kubernetes import pods, program, render
from tests.support.models import conv_model, write_conv_shards, write_model
from tests.support.servers import free_port, wait_for


class LocalPod:
    """Does what a kubelet would, but that volumes are folders and every address is loopback."""

    def __init__(self, pod, objects, folder):
        (self.container,) = pod["spec"]["containers"]
        self.objects, self.folder = objects, folder
        self.volumes = {volume["name"]: volume for volume in pod["spec"].get("volumes", [])}
        self.mount()
        variables = {}
        for source in self.container.get("envFrom", []):
            if "configMapRef" in source:
                variables |= objects["ConfigMap", source["configMapRef"]["name"]]["data"]
            else:
                variables |= self.secret(source["secretRef"]["name"])
        for variable in self.container["env"]:
            if "value" in variable:
                variables[variable["name"]] = variable["value"]
            elif (ref := variable["valueFrom"]["secretKeyRef"])["key"] in self.secret(ref["name"]):
                variables[variable["name"]] = self.secret(ref["name"])[ref["key"]]
            else:
                assert ref["optional"]
        self.environment = {name: self.localize(value) for name, value in variables.items()} | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "CUDA_VISIBLE_DEVICES": "",
        }
        words = map(self.localize, self.container["command"] + self.container.get("args", []))
        self.command = [
            re.sub(r"\$\((\w+)\)", lambda name: self.environment[name[1]], word) for word in words
        ]

    def mount(self):
        for mount in self.container["volumeMounts"]:
            (folder := Path(self.localize(mount["mountPath"]))).mkdir(parents=True, exist_ok=True)
            secret = self.volumes.get(mount["name"], {}).get("secret")
            for key, text in self.secret(secret["secretName"]).items() if secret else ():
                (folder / key).write_text(text)

    def secret(self, name):
        return {key: base64.b64decode(v).decode() for key, v in self.objects["Secret", name]["data"].items()}

    def localize(self, text):
        if any(text.startswith(mount["mountPath"]) for mount in self.container["volumeMounts"]):
            return f"{self.folder}{text}"
        for kind, name in self.objects:
            if kind == "Service":
                text = text.replace(f"{name}.ml.svc", "127.0.0.1")
        return text.replace("0.0.0.0", "127.0.0.1")

    def run(self, command=None):
        return subprocess.run(command or self.command, env=self.environment, capture_output=True, text=True)

    def start(self, stack):
        log = stack.enter_context((self.folder / "log").open("wb"))
        command = [shutil.which(self.command[0], path=self.environment["PATH"]), *self.command[1:]]
        self.process = subprocess.Popen(tethered(command), env=self.environment, stdout=log, stderr=log)
        stack.enter_context(self.process)
        stack.callback(self.process.kill)

    def passes(self, name):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        probe = self.container[name]
        if "exec" in probe:
            return self.run(probe["exec"]["command"]).returncode == 0
        port = {port["name"]: port["containerPort"] for port in self.container["ports"]}[
            probe["httpGet"]["port"]
        ]
        try:  # A kubelet names the pod by its address, and has no token.
            url = f"http://127.0.0.1:{port}{probe['httpGet']['path']}"
            return httpx.get(url, headers={"Host": f"10.1.2.3:{port}"}).is_success
        except httpx.TransportError:
            return False


@pytest.fixture
def release(tmp_path, minio_server):
    program("redis-server")
    objects = render(
        api={"port": free_port()},
        redis={"port": free_port(), "password": "p@ss/w:rd #1"},
        store={
            "url": f"s3://{minio_server.new_bucket()}/calibrant",
            "endpoint": minio_server.endpoint,
            "region": "us-east-1",
            "existingSecret": "keys",
        },
        gpuPools=[{"name": "t4", "computeCapability": "7.5", "replicas": 0}],
        retention={"enabled": True},
    )
    keys = {"AWS_ACCESS_KEY_ID": minio_server.ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": minio_server.SECRET_KEY}
    objects["Secret", "keys"] = {
        "data": {name: base64.b64encode(value.encode()) for name, value in keys.items()}
    }
    return {name: LocalPod(pod, objects, tmp_path / name) for name, pod in pods(objects).items()}


def test_a_job_passes_through_the_rendered_commands(release, tmp_path):
    url, token = (release["test"].environment[name] for name in ("CALIBRANT_URL", "CALIBRANT_TOKEN"))
    with ExitStack() as stack:
        release["cpu"].start(stack)
        release["api"].start(stack)
        wait_for(lambda: release["api"].passes("startupProbe"))  # Pods start in any order.
        assert not release["api"].passes("readinessProbe")
        release["redis"].start(stack)
        wait_for(lambda: release["redis"].passes("readinessProbe"))
        wait_for(lambda: release["api"].passes("readinessProbe"))
        assert httpx.get(f"{url}/v1/jobs").status_code == 401

        client = stack.enter_context(Client(url, token))
        job = client.submit(
            model=write_model(conv_model(), tmp_path / "model.onnx"),
            data=write_conv_shards(tmp_path / "calib", shards=2),
            name="first",
            method="max",
            targets=[{"gpu": "rtx3080", "runtime": "tensorrt-rtx"}],
        )
        assert job.wait(timeout=180).state == "succeeded"
        assert release["api"].passes("livenessProbe")
        assert release["cpu"].passes("livenessProbe")
        for component in ("test", "retention"):
            result = release[component].run()
            assert result.returncode == 0, result.stdout + result.stderr

        named = render(auth={"tokens": [{"name": "lead", "token": "a:#b", "scopes": ["promote"]}]})
        release["api"].objects.update({key: named[key] for key in named if key[1].endswith("-tokens")})
        release["api"].mount()
        assert stack.enter_context(Client(url, "a:#b")).promote("first", job.id).submitted_by == "lead"
        client.download_engine("first@production", "rtx3080", tmp_path / "first.plan", runtime="tensorrt-rtx")
        assert (tmp_path / "first.plan").read_bytes().startswith(b"vtrt")

        without_gpu = release["gpu-t4"].run()
        assert without_gpu.returncode == 1
        assert re.search(r"\[(cuda_unavailable|unusable_worker)\]", without_gpu.stderr)
        release["cpu"].process.terminate()
        assert release["cpu"].process.wait(30) == 0
