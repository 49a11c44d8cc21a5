"""A store as the first release wrote it, without the large files. Every later release has to open it.

Never regenerate it. When a format changes, add another store beside it.
"""

import json
import shutil
from pathlib import Path

import pytest

from calibrant.artifacts.out_folder import parse_manifest
from calibrant.artifacts.ranges import Ranges
from calibrant.errors import CalibrantError
from calibrant.sources.reader import Sources

STORE = Path(__file__).parent / "fixtures/formats/store"
JOB = "j1mapcw899w7y1qcem"


def test_format_1_is_served(api):
    shutil.copytree(STORE, api.store.root)
    job = api.client.job(JOB)
    manifest = job.manifest()
    assert (manifest.state, manifest.quality.sqnr_db) == ("partial", 35.81)
    assert [engine.state for engine in manifest.engines] == ["succeeded", "failed", "succeeded"]

    engine = api.client.find_engine("conv", "rtx3090", runtime="tensorrt-rtx", version="1.7", os="linux")
    assert (engine.job, engine.path, engine.size) == (JOB, "engines/sm86/model.plan", 423_932)
    assert Ranges.model_validate_json(job.read("ranges.json")).tensors["x"].count == 32 * 16 * 8 * 8

    shards = Sources(api.store, api.settings).expand(manifest.provenance["spec"]["data"])
    assert sorted(shard.name for shard in shards) == [f"calib/00{number}.npz" for number in range(4)]


def test_a_newer_writers_fields_are_ignored_but_its_format_is_not_guessed_at():
    fields = json.loads((STORE / "jobs" / JOB / "manifest.json").read_bytes())
    assert parse_manifest(json.dumps(fields | {"added_later": 1}).encode()).job == JOB
    with pytest.raises(CalibrantError, match="upgrade"):
        parse_manifest(json.dumps(fields | {"format": 2}).encode())


def test_a_release_of_format_1_is_served(api):
    shutil.copytree(STORE, api.store.root)
    api.store.write("models/conv/releases/00000001.json", STORE.parent / "release-1.json")
    (release,) = api.client.releases("conv")
    assert (release.action, release.submitted_by, release.note) == ("promote", "ada", "first")
    assert api.client.find_engine("conv@production", "rtx3090").job == JOB
