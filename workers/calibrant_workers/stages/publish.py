"""Put the winning attempts' files in place. The manifest goes last, and is the commit point.

Every attempt at this stage copies the same bytes, so a late or repeated one changes nothing.
"""

import hashlib

from calibrant.errors import CalibrantError, TransientError
from calibrant.jobs.steps import Ending, Outcome
from calibrant.manifest import Manifest
from calibrant.record import StoredFile
from calibrant.store.index import add_entry
from calibrant.store.published import artifact_key
from calibrant_workers.stages.task import Task


def run(task: Task) -> Outcome:
    stored = StoredFile.model_validate(task.payload["manifest"])
    content = task.store.read(stored.key)
    if hashlib.sha256(content).hexdigest() != stored.sha256:
        raise TransientError("corrupt_object", f"{stored.key} in the store does not match its SHA-256")
    manifest = Manifest.model_validate_json(content)
    for number, file in enumerate(manifest.files):
        source = StoredFile.model_validate(task.payload["files"][file.path])
        task.store.copy(source.key, artifact_key(task.job, file.path))
        task.progress((number + 1) / (len(manifest.files) + 1))
    if not task.store.create(artifact_key(task.job), content):
        raise CalibrantError(
            "already_published", f"the store already holds another manifest for job {task.job}"
        )
    add_entry(task.store, manifest)
    return Outcome(ending=Ending(state=manifest.state, error=manifest.error))
