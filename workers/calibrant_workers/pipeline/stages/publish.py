"""Put the winning attempts' files in place. The manifest goes last, and is the commit point.

Every attempt at this stage copies the same bytes, so a late or repeated one changes nothing.
"""

import hashlib

from calibrant.errors import TransientError
from calibrant.jobs.steps import Ending
from calibrant.manifest import Manifest
from calibrant.store.index import add_entry
from calibrant.store.published import artifact_key
from calibrant_workers.pipeline.state import Publication
from calibrant_workers.pipeline.task import Order, Task


def run(task: Task, order: Publication) -> Ending | Order:
    # A manifest that is there already stands, even if Redis lost its last writes and chose other winners.
    if task.store.stat(artifact_key(task.job)) is None:
        _put_in_place(task, order)
    manifest = Manifest.model_validate_json(task.store.read(artifact_key(task.job)))
    add_entry(task.store, manifest)
    return Order() if task.spec.promote else Ending(state=manifest.state, error=manifest.error)


def _put_in_place(task: Task, order: Publication) -> None:
    stored = order.manifest
    content = task.store.read(stored.key)
    if hashlib.sha256(content).hexdigest() != stored.sha256:
        raise TransientError("corrupt_object", f"{stored.key} in the store does not match its SHA-256")
    files = Manifest.model_validate_json(content).files
    for number, file in enumerate(files):
        task.progress(number / len(files))
        task.store.copy(order.files[file.path].key, artifact_key(task.job, file.path))
    task.store.create(artifact_key(task.job), content)
