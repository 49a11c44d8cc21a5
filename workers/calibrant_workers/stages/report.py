"""report.html."""

from html import escape

from calibrant.manifest import Manifest
from calibrant_workers.stages.state import JobState
from calibrant_workers.stages.task import Task


def write_report(task: Task, state: JobState, manifest: Manifest) -> bytes:
    quality = escape(manifest.quality.model_dump_json(indent=2))
    return f"<!doctype html><h1>{escape(manifest.name)}: {manifest.state}</h1><pre>{quality}</pre>".encode()
