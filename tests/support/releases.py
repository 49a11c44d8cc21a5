"""Versions of a model to release, and a server with named tokens."""

import json

import pytest

from tests.support.api import engine, publish

TOKENS = [
    {"name": "ada", "token": "ada-secret", "scopes": ["submit", "promote"]},
    {"name": "search-ci", "token": "search-secret", "scopes": ["submit", "promote"], "names": ["search-*"]},
    {"name": "fleet", "token": "fleet-secret", "scopes": ["read"]},
    {"name": "search-dev", "token": "dev-secret", "scopes": ["submit"], "names": ["search-*"]},
    {"name": "ads-ci", "token": "ads-secret", "scopes": ["submit", "promote"], "names": ["ads"]},
]


def version(store, *gpus, takes="x", engines=None, model="a", comparisons=None, known=None, **fields):
    """Publish a job with engines, and return its id. By default all are of one float model."""
    tensors = {"inputs": [{"name": takes, "dtype": "float32", "shape": ["N", 3]}], "outputs": []}
    provenance = tensors | {"spec": {"labels": fields.pop("labels", {})}}
    provenance |= {"model": {"sha256": model, "external_data": []}, "comparisons": comparisons or {}}
    engines = engines or [engine(gpu) for gpu in gpus or ["t4"]]
    return publish(store, engines=engines, provenance=provenance | (known or {}), **fields).job


@pytest.fixture
def team_api(start_api, tmp_path):
    (tmp_path / "tokens.json").write_text(json.dumps({"tokens": TOKENS}))
    return start_api(tokens_file=tmp_path / "tokens.json")
