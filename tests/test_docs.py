"""The examples in README.md and docs/.

Every `calibrant` line of an sh block has to parse. A comment on the line above a block asks for more:

    <!-- spec -->            the block is a job spec, or a part of one
    <!-- file: job.yaml -->  it is saved under that name
    <!-- run -->             it is executed, with model.onnx, retrained.onnx, calib/, holdout/ and a server
    <!-- serve -->           it starts the server of the tutorial, which begins with an empty folder
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import pytest
from standardwebhooks import WebhookVerificationError

from calibrant.cli.frame import COMMANDS, parse_arguments
from calibrant.cli.job_options import add_job_options
from calibrant.jobs.webhooks import sign
from calibrant.manifest import Manifest
from calibrant.spec import JobSpec
from calibrant.spec.documents import read_yaml
from calibrant.spec.parsing import parse_spec
from calibrant.system.settings import Settings
from tests.support.fleet import Fleet, calibrant_command
from tests.support.models import conv_model, normal, write_conv_shards, write_model
from tests.support.servers import RedisServer

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


class Block(NamedTuple):
    mark: str
    language: str
    text: str


def blocks(page):
    return [
        Block(*found)
        for found in re.findall(r"(?ms)^(?:<!-- ([^\n]*) -->\n)?```(\w*)\n(.*?)^```", PAGES[page])
    ]


def command_lines(script):
    for line in script.replace("\\\n", " ").splitlines():
        if found := re.search(r"(?:^|\$\(|&& |^(?:\w+=\S+ )+|/bin/)calibrant (.*)", line.strip()):
            words = shlex.shlex(found[1].removesuffix(")"), posix=True, punctuation_chars=True)
            words.whitespace_split = True
            arguments = list(words)
            yield arguments[: next((n for n, word in enumerate(arguments) if word[:1] in "|&;<>)"), None)]


@pytest.mark.parametrize("page", PAGES)
def test_commands_and_specs_are_valid(page):
    for block in blocks(page):
        assert re.fullmatch(r"|run|serve|spec|file: \S+", block.mark)
        if block.mark == "spec":
            parse_spec({"model": "model.onnx"} | read_yaml(block.text))
        for command, *arguments in command_lines(block.text) if block.language in ("sh", "bash") else ():
            assert command in COMMANDS
            parse_arguments(command, arguments)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    (folder / "tokens.yaml").write_text(
        "tokens: [{name: docs, token: for-the-docs, scopes: [submit, promote]}]"
    )
    settings = {
        "tokens_file": folder / "tokens.yaml",
        "stage_package": "calibrant_workers.pipeline.stages",
        "lease_seconds": 30,
    }
    with RedisServer(folder / "redis") as redis, Fleet(folder, redis.url, **settings) as fleet:
        fleet.start("worker")
        yield {"CALIBRANT_URL": fleet.start_server().url, "CALIBRANT_TOKEN": "for-the-docs"}


def reader_environment(home):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    no_proxy = ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")]))
    return os.environ | {"PATH": path, "CALIBRANT_HOME": str(home), "no_proxy": no_proxy}


def lay_out(page, folder):
    """Save the page's files, and return its script in each language."""
    scripts = {}
    for block in blocks(page):
        if block.mark.startswith("file: "):
            (folder / block.mark.removeprefix("file: ")).write_text(block.text)
        elif block.mark == "run":
            scripts[block.language] = scripts.get(block.language, "") + block.text
    return scripts


def run_script(language, script, folder, environment):
    program = {"sh": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}[language]
    result = subprocess.run([*program, script], cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_examples_run(server, tmp_path, subtests):
    """One test for all pages, so that one server and its warm worker serve them."""
    for page in sorted(PAGES.keys() - {"tutorial.md"}):
        folder = tmp_path / page
        write_model(conv_model(), folder / "model.onnx")
        write_model(conv_model(b1=normal(16, seed=2, scale=0.11)), folder / "retrained.onnx")
        write_conv_shards(folder / "calib")
        write_conv_shards(folder / "holdout", seed=7)
        for language, script in lay_out(page, folder).items():
            with subtests.test(page=page, language=language):
                run_script(language, script, folder, reader_environment(tmp_path) | server)


@pytest.mark.timeout(900)  # It downloads and builds a real model, perhaps on a busy machine.
def test_the_tutorial_ends_with_the_promoted_engine(tmp_path):
    (folder := tmp_path / "work").mkdir()
    environment = reader_environment(tmp_path / "home") | {"CALIBRANT_DEFAULT_RUNTIME": "tensorrt-rtx"}
    (serve,) = command_lines(next(block.text for block in blocks("tutorial.md") if block.mark == "serve"))
    command = calibrant_command(*serve, "--port", 0)
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            environment["CALIBRANT_URL"] = process.stdout.readline().split()[-1]
            run_script("sh", lay_out("tutorial.md", folder)["sh"], folder, environment)
        finally:
            process.terminate()
    manifest = Manifest.model_validate_json((folder / "build/manifest.json").read_bytes())
    (engine,), (metric,) = manifest.engines, manifest.quality.metrics
    assert (engine.target, engine.precision, metric.type) == ("sm86", "int8", "embedding")
    assert manifest.quality.held_out
    assert (folder / "encoder.plan").read_bytes() == (folder / "build" / engine.path).read_bytes()
    assert (folder / "build/report.html").exists()


def test_the_webhook_example_accepts_only_what_calibrant_signed():
    example, body, now = {}, b'{"data": {"id": "j1"}}', str(int(time.time()))
    exec(next(block.text for block in blocks("operating.md") if "def ended_job" in block.text), example)
    for secret, given in {"whsec_c2VjcmV0IQ==": "whsec_c2VjcmV0IQ==", "any text": b"any text"}.items():
        signature = sign(secret, "j1", now, body)
        headers = {"webhook-id": "j1", "webhook-timestamp": now, "webhook-signature": signature}
        assert example["ended_job"](given, headers, body) == {"id": "j1"}
        with pytest.raises(WebhookVerificationError):
            example["ended_job"](given, headers, b"[]")


def test_the_reference_pages_leave_nothing_out(api):
    fields = [*JobSpec.model_fields.keys() - {"quality", "search"}]
    fields += [
        f"{name}.{inner}"
        for name in ("quality", "search")
        for inner in JobSpec.model_fields[name].annotation.model_fields
    ]
    parser = argparse.ArgumentParser(add_help=False)
    add_job_options(parser)
    flags = [flag for flag in re.findall(r"--[\w-]+", parser.format_usage()) if flag.islower()]
    paths = api.http.get("/openapi.json").json()["paths"]
    routes = [f"{method.upper()} {path}" for path in paths for method in paths[path]]
    for page, names in {"job-spec.md": [*fields, *COMMANDS, *flags], "api.md": routes}.items():
        assert [name for name in names if not re.search(f"`{re.escape(name)}[` ]", PAGES[page])] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    folder = ROOT if page == "README.md" else ROOT / "docs"
    for target, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", PAGES[page]):
        assert (folder / target).exists(), target
        headings = re.findall(r"(?m)^#+ (.*)", (folder / (target or page)).read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w-]", "", text.lower().replace(" ", "-")) for text in headings]


def test_every_variable_named_is_a_setting():
    named = set(re.findall(r"CALIBRANT_([A-Z][A-Z_]*)", " ".join(PAGES.values())))
    of_compose = set(re.findall(r"\$\{CALIBRANT_([A-Z_]+)", (ROOT / "compose.yaml").read_text()))
    assert named - {name.upper() for name in Settings.model_fields} - of_compose == set()
