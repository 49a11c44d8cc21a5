"""The commands that talk to a server, and the frame around all of them."""

import json
import os
import pty
import subprocess
import sys

import pytest

from calibrant.cli import main
from calibrant.cli.frame import COMMANDS
from calibrant.hardware import deployer
from calibrant.record import Problem
from tests.support.api import engine, publish
from tests.support.messages import lacks

MODEL = "store://zoo/net.onnx"
HEAVY = [
    "numpy",
    "onnx",
    "onnxruntime",
    "redis",
    "boto3",
    "botocore",
    "celery",
    "fastapi",
    "uvicorn",
    "psutil",
]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main(list(arguments))
        return status, *capsys.readouterr()

    return run


def test_submit_prints_the_id_last(cli, api):
    status, out, _ = cli("submit", MODEL, "--label", "run=7")
    assert (status, api.client.job(out).status().labels) == (0, {"run": "7"})
    api.finish()

    warning = Problem(code="shard_left_out", message="[bold]\x1b[2J.npz is unreadable")
    api.finish_soon(engines=[engine("t4"), engine("l4", executed=True)], warnings=[warning])
    status, out, err = cli("submit", MODEL, "--wait", "--out", "out")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert status == 0
    assert api.client.job(lines[-1]).status().state == "succeeded"
    quality, t4, l4 = lines[2:5]
    assert all(fact in quality for fact in ("int8", "31.3 dB", "32 calibration", "not held out"))
    for row, gpu, sm in [(t4, "t4", "sm75"), (l4, "l4", "sm89")]:
        assert {gpu, sm, "int8", "tensorrt", "10.4.0.26", "42", "executed"} <= set(row.split())
        assert f"engines/{sm}/model.plan" in row
    assert ("not executed" in t4, "not executed" in l4) == (True, False)
    assert any("[bold]\\x1b[2J.npz" in line and warning.code in line for line in lines)
    assert "\x1b" not in out + err


def test_a_failed_target_gives_status_1_and_is_explained_once(cli, api):
    error = Problem(code="no_worker", message="needs a V100")
    engines = [engine(), engine("v100", state="failed", path=None, error=error)]
    api.finish_soon(state="partial", error=error, engines=engines)
    status, out, err = cli("submit", MODEL, "--wait")
    assert (status, (out + err).count("needs a V100"), "FAILED" in out) == (1, 1, True)


def test_a_job_that_published_nothing_does_not_pass_off_older_files(cli, api):
    earlier = publish(api.store).job
    assert cli("download", earlier, "--out", "out")[0] == 0
    job = cli("submit", MODEL, "--idempotency-key", "k")[1].strip()
    assert cli("cancel", job)[:2] == (0, f"{job} is cancelled\n")
    status, out, _ = cli("submit", MODEL, "--idempotency-key", "k", "--out", "out")
    assert status == 1
    assert f"earlier job {earlier}" in out


def test_status_and_logs(cli, api):
    job = api.submit()
    status, out, _ = cli("status", job)
    assert (status, "is queued" in out, "waiting for" in out) == (0, True, True)
    assert "wait_timeout" in cli("status", job, "--timeout", "0")[2]
    api.finish()
    assert "succeeded" in cli("logs", job, "--follow")[1].splitlines()[-1]
    assert job in cli("status", "--state", "succeeded")[1]
    assert cli("status", "--name", "other")[1] == "no jobs\n"


def test_json_is_all_that_standard_output_holds(cli, api):
    def document(*arguments):
        return json.loads(cli(*arguments, "--json")[1])

    api.finish_soon(engines=[engine()])
    result = document("submit", MODEL, "--wait")
    job = result["id"]
    assert result["manifest"]["quality"]["sqnr_db"] == 31.26
    assert document("status", job)["state"] == document("cancel", job)["state"] == "succeeded"
    assert document("status")["jobs"][0]["id"] == document("download", "net", "--gpu", "t4")["job"] == job
    assert document("download", "--list")["published"][0]["job"] == job
    assert document("status", "nothing")["error"]["code"] == "job_not_found"
    assert [json.loads(line)["id"] for line in cli("logs", job, "--json")[1].splitlines()][:2] == [1, 2]


def test_download_saves_what_fits_or_lists_what_exists(cli, api, tmp_path, monkeypatch):
    publish(api.store, "old", [engine()])
    publish(api.store, "new", [engine(runtime_version="11.4.0.106")])
    assert (
        cli("download", "net", "--gpu", "T4")[0] == cli("download", "net", "--gpu", "t4", "-o", "a/")[0] == 0
    )
    assert (
        (tmp_path / "net.plan").read_text()
        == (tmp_path / "a/net.plan").read_text()
        == "new engines/sm75/model.plan"
    )
    status, _, err = cli("download", "net", "--gpu", "v100")
    assert (status, "10.4.0.26" in err, "11.4.0.106" in err) == (1, True, True)

    monkeypatch.setattr(deployer, "local_gpu", lambda: "sm75")
    monkeypatch.setattr(deployer, "installed_runtimes", lambda: {"tensorrt": "10.4.0.post1"})
    monkeypatch.setattr("platform.system", lambda: "Linux")
    assert cli("download", "net", "--out", "here.plan")[0] == 0
    assert (tmp_path / "here.plan").read_text().startswith("old ")


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["sumbit"], "mean submit"),
        (["submit"], "name a MODEL"),
        (["submit", MODEL, "--traget", "t4"], "mean --target"),
        (["submit", MODEL, "--target", "t44"], "t4"),
        (["submit", MODEL, "--method", "percentile:101"], "percentile:P"),
        (["submit", MODEL, "--min-sqnr-db", "nan"], "min_sqnr_db"),
        (["submit", MODEL, "--label", "x"], "--label"),
        (["submit", MODEL, "--data", "absent"], "absent"),
        (["submit", MODEL, "--spec", "absent.yaml"], "absent.yaml"),
        (["submit", "absent.onnx"], "absent.onnx"),
        (["submit", "."], "no ONNX file"),
        (["submit", "s3://elsewhere/net.onnx"], "CALIBRANT_ALLOWED_SOURCES"),
        (["status", "--url", "ftp://x"], "CALIBRANT_URL"),
        (["cancel"], "JOB"),
        (["download"], "NAME"),
    ],
    ids=str,
)
def test_a_wrong_command_gets_one_line_and_status_2(cli, api, arguments, hint):
    status, out, err = cli(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert hint in err


def test_an_absent_server_is_explained(cli, start_api, monkeypatch):
    monkeypatch.setattr("calibrant.client.transport._FIRST_CONTACT_SECONDS", 0)
    api = start_api()
    api.close()
    status, _, err = cli("status", "--url", api.url)
    assert (status, "calibrant serve" in err) == (1, True)


def test_the_base_install_has_the_client_commands_and_names_the_extra_for_the_rest(api, tmp_path):
    publish(api.store, engines=[engine()])
    (tmp_path / "net.onnx").write_bytes(b"")
    script = f"""
import contextlib, sys
sys.modules.update(dict.fromkeys({HEAVY}))
from calibrant.cli import main
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        assert main([command, "--help"]) == 1 and command in ("doctor", "worker", "demo"), command
assert main(["download", "net", "--gpu", "t4"]) == main(["submit", "net.onnx"]) == 0
assert main(["run", "net.onnx", "--out", "out"]) == main(["gc"]) == main(["serve", "--port", "0"]) == 1
"""
    environment = os.environ | {"CALIBRANT_HOME": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "pip install 'calibrant[local]'" in result.stderr
    assert result.stderr.count("pip install 'calibrant[api]'") == 2


def test_closed_streams_are_no_fault():
    command = ["sh", "-c", '"$@" <&- >&- 2>&-', "sh", sys.executable, "-m", "calibrant", "--version"]
    assert subprocess.run(command).returncode == 0


def test_a_terminal_gets_bars_and_users_text_is_not_markup(api):
    job = api.submit()
    lease = api.claim()
    api.leases.heartbeat(lease, 0.5, ["[/bold] [red]x \x1b]0;title\x07"])
    api.finish(lease)
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "calibrant", "status", job, "--wait"]
    subprocess.run(command, stdout=terminal, stderr=terminal, env=os.environ | {"TERM": "xterm"}, check=True)
    shown = os.read(reader, 65_536).decode()
    os.close(reader)
    os.close(terminal)
    assert "[/bold] [red]x \\x1b]0;title\\x07" in shown
    assert "━" in shown


def test_ctrl_c_during_the_imports_gives_no_traceback(cli, monkeypatch):
    class Interrupting:
        def find_spec(self, *_):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "calibrant.cli.frame")
        patch.setattr(sys, "meta_path", [Interrupting()])
        result = cli("status")
    assert result == (130, "", "interrupted\n")


def test_releasing_and_listing(cli, api, tmp_path):
    speedup = {"speedup": {"over": "fp16", "value": 1.6, "basis": "estimated"}}
    provenance = {"spec": {"labels": {"run": "7"}}}
    old = publish(api.store, engines=[engine(details=speedup)], submitted_by="ada", provenance=provenance).job
    new = publish(api.store, engines=[engine()]).job
    assert cli("promote", "net", old, "--note", "first\x1b[2J") == (0, f"net@production names {old}\n", "")
    listed = cli("download", "net@production", "--list")[1]
    assert not lacks(listed, old, "production", "ada", "31.3 dB", "run=7", "1.60 estimated")
    assert new not in listed

    def fetch():
        return json.loads(cli("download", "net@production", "--gpu", "t4", "--json")[1])

    assert (fetch()["changed"], fetch()["changed"], (tmp_path / "net.plan").exists()) == (True, False, True)
    assert (cli("promote", "net", new)[0], cli("promote", "net", new, "--force")[0]) == (1, 0)
    assert (fetch()["job"], cli("withdraw", "net", new)[0]) == (new, 1)
    assert cli("rollback", "net")[0] == cli("withdraw", "net", new)[0] == 0
    assert fetch()["job"] == old
    assert "withdrawn" in cli("download", "net", "--job", new, "--gpu", "t4")[2]
    history = cli("history", "net")[1]
    assert [line.split()[3] for line in history.splitlines()[1:]] == [
        "withdraw",
        "rollback",
        "promote",
        "promote",
    ]
    assert ("\x1b" in history, "forced: [quality_unproven]" in history) == (False, True)
    assert [cli("download", name, "--gpu", "t4")[0] for name in ("net@staging", "net@")] == [1, 2]
