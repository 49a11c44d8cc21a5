"""The manual's recipes, as far as they go with no cluster, Triton, Airflow or GitHub."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.api import engine
from tests.support.kubernetes import api_server
from tests.support.models import conv_model
from tests.support.releases import version

PAGE = (Path(__file__).parents[2] / "docs/releases.md").read_text()
VERSION = "10.13.0.35"
FILES = {
    f"triton/{VERSION}/sst2/config.pbtxt": b"",
    f"triton/{VERSION}/sst2/1/sm89.plan": b"",
    "model.int8.onnx": conv_model().SerializeToString(),
}


def recipe(title):
    return re.findall(r"(?ms)^```\w*\n(.*?)^```", PAGE.partition(f"### {title}\n")[2].partition("\n#")[0])


@pytest.fixture
def run(api, tmp_path):
    job = version(api.store, name="sst2", engines=[engine("l4", runtime_version=VERSION)], files=FILES)
    api.client.promote("sst2", job)
    (tmp_path / "job.yaml").write_text("{name: sst2, model: store://a.onnx, data: store://b/, targets: l4}")

    def run(*command, **environment):
        environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        return subprocess.check_output(command, cwd=tmp_path, env=os.environ | environment, text=True)

    return run


def test_the_init_container_pulls_the_engine(run, tmp_path):
    (pod,) = map(yaml.safe_load, recipe("An init container"))
    (container,) = pod["spec"]["initContainers"]
    (mount,) = container["volumeMounts"]
    run(*(word.replace(mount["mountPath"], str(tmp_path)) for word in container["command"]))
    assert (tmp_path / "sst2.plan").read_text().endswith("engines/sm89/model.plan")


@pytest.mark.xdist_group("kubernetes")
def test_kubernetes_takes_its_pod(tmp_path):
    (pod,) = map(yaml.safe_load, recipe("An init container"))
    with api_server(tmp_path) as (client, _):
        client.post("/api/v1/namespaces", json={"metadata": {"name": "ml"}}).raise_for_status()
        client.post("/api/v1/namespaces/ml/serviceaccounts", json={"metadata": {"name": "default"}})
        response = client.post("/api/v1/namespaces/ml/pods?fieldValidation=Strict", json=pod)
    assert response.is_success, response.text


def test_triton_is_pointed_at_a_repository(run, tmp_path):
    fetch, start = recipe("Triton")[0].splitlines()
    run("bash", "-ec", fetch)
    assert (tmp_path / start.split()[-1] / "sst2/1/sm89.plan").exists()


def test_onnx_runtime_opens_the_graph(run):
    script = f"{recipe('ONNX Runtime')[0]}\nprint(session.get_inputs()[0].name)"
    assert run(sys.executable, "-W", "ignore", "-c", script).split()[-1] == "x"


def test_a_retried_airflow_task_finds_its_job(run, api):
    api.finish_soon()
    script = f"{recipe('Airflow')[0]}\nprint(release(run_id='one'), release(run_id='one'))"
    (first, second), (job,) = run(sys.executable, "-c", script).split(), api.ledger.list_jobs().jobs
    assert first == second == job.id


def test_the_github_step_submits_and_names_its_job(run, api, tmp_path):
    ((step,),) = map(yaml.safe_load, recipe("GitHub Actions"))
    api.finish_soon()
    run("bash", "-ec", step["run"], GITHUB_SHA="abc", GITHUB_RUN_ID="7", GITHUB_OUTPUT=str(tmp_path / "out"))
    (job,) = api.ledger.list_jobs(labels={"commit": "abc"}).jobs
    assert (tmp_path / "out").read_text() == f"job={job.id}\n"
    assert json.loads(api.ledger.spec(job.id))["promote"] == "production"
