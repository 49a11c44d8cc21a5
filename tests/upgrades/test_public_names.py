"""What a program can import. Only ever add to this."""

from importlib import import_module

import pytest

PUBLIC = {
    "calibrant": "ApiError CalibrantError Client JobFailedError JobHandle JobSpec Manifest SpecError "
    "WaitTimeoutError load_spec",
    "calibrant.bodies": "Fleet",
    "calibrant.catalog": "ChosenEngine IndexEntry ModelSummary PublishedEngine Version",
    "calibrant.client": "ApiError Client JobFailedError JobHandle WaitTimeoutError",
    "calibrant.errors": "CalibrantError SpecError",
    "calibrant.jobs.records": "Delivery Event Job Queue StageProgress Wait Worker",
    "calibrant.manifest": "Engine Manifest ManifestFile OutputQuality QualityReport",
    "calibrant.record": "Problem",
    "calibrant.releases": "Promotion Release",
    "calibrant.spec": "JobSpec Target",
    "calibrant_workers.stats.record": "load_statistics",
}


@pytest.mark.parametrize("module", PUBLIC)
def test_a_public_name_stays_where_it_was(module):
    assert [name for name in PUBLIC[module].split() if not hasattr(import_module(module), name)] == []
