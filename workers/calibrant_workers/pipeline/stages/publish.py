"""Put the winning attempts' files in place. The manifest goes last, and is the commit point.

If Redis loses writes, two attempts can come here with different winners. So the store decides whose are
published, and every attempt copies those: a late or repeated one changes nothing.
"""

import hashlib
from functools import partial

from calibrant.errors import CalibrantError, TransientError
from calibrant.jobs.steps import Ending
from calibrant.manifest import Manifest
from calibrant.record import StoredFile
from calibrant.store.index import add_entry
from calibrant.store.published import artifact_key
from calibrant.store.verifications import note_unverified
from calibrant_workers.pipeline.state import Publication
from calibrant_workers.pipeline.task import Order, Task
from calibrant_workers.thread_pool import side_by_side


def run(task: Task, order: Publication) -> Ending | Order:
    if order.manifest:
        _put_in_place(task, order)
    manifest = Manifest.model_validate_json(task.store.read(artifact_key(task.job)))
    add_entry(task.store, manifest)
    note_unverified(task.store, manifest)
    return Order() if task.spec.promote else Ending(state=manifest.state, error=manifest.error)


def _put_in_place(task: Task, own: Publication) -> None:
    decision = f"work/{task.job}/publication.json"
    is_own = task.store.create(decision, own.model_dump_json().encode())
    # Only now, since the first decision is swept away once its manifest is there.
    if task.store.stat(artifact_key(task.job)):
        return
    chosen = own if is_own else Publication.model_validate_json(task.store.read(decision))
    assert chosen.manifest is not None
    try:
        side_by_side(partial(_verify, task), [chosen.manifest, *chosen.files.values()])
    except CalibrantError as error:
        if error.code in ("not_found", "corrupt_object"):
            task.store.delete(decision)  # Nobody can carry it out, so the job starts again.
        raise
    content = task.store.read(chosen.manifest.key)
    paths = [file.path for file in Manifest.model_validate_json(content).files]

    def copy(number: int) -> None:
        task.progress((1 + number / len(paths)) / 2)
        task.store.copy(chosen.files[paths[number]].key, artifact_key(task.job, paths[number]))

    side_by_side(copy, range(len(paths)))
    task.store.create(artifact_key(task.job), content)


def _verify(task: Task, stored: StoredFile) -> None:
    digest = hashlib.sha256()
    for chunk in task.store.stream(stored.key):
        task.progress(0)
        digest.update(chunk)
    if digest.hexdigest() != stored.sha256:
        raise TransientError("corrupt_object", f"{stored.key} in the store does not match its SHA-256")
