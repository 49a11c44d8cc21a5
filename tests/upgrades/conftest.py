import io
import os
import subprocess
import tarfile

import pytest

from tests.support.fleet import ROOT, Fleet

RELEASED = "8b04bac"


@pytest.fixture
def fleet(tmp_path, redis_url):
    """It has the real stages. No reconciler runs."""
    with Fleet(tmp_path, redis_url, threads=1) as started:
        started.settings = started.settings.replace(stage_package="calibrant_workers.pipeline.stages")
        yield started


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The environment in which a process runs the released commit's own code."""
    folder, parts = tmp_path_factory.mktemp("released"), ["service", "api", "workers"]
    archive = subprocess.run(["git", "archive", RELEASED, *parts], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the released commit, {RELEASED}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    return {"PYTHONPATH": os.pathsep.join(str(folder / part) for part in parts)}
