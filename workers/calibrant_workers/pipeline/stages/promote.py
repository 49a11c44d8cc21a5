"""Move the spec's alias to the job. Whether or not that can be done, the job ends as its manifest says."""

from calibrant.errors import CalibrantError, TransientError
from calibrant.jobs.steps import Ending
from calibrant.manifest import Manifest
from calibrant.releases import Promotion, Release
from calibrant.store.published import STORE_REFUSALS, artifact_key
from calibrant.store.registry import Model, Registry
from calibrant.store.releasing import Releaser, expecting
from calibrant_workers.pipeline.task import Task


def run(task: Task) -> Ending:
    alias, manifest = task.spec.promote, Manifest.model_validate_json(task.store.read(artifact_key(task.job)))
    assert alias is not None
    try:
        promotion = Promotion(alias=alias, release=_promote(task, manifest, alias))
    except CalibrantError as error:
        if isinstance(error, TransientError) or error.code in STORE_REFUSALS:
            raise
        message = f"the job was not promoted to {manifest.name}@{alias}: {error}"
        promotion = Promotion(alias=alias, error=error.problem.replace(message=message))
    task.log(promotion.error.message if promotion.error else f"{manifest.name}@{alias} names this job")
    return Ending(state=manifest.state, error=manifest.error, promotion=promotion)


def _promote(task: Task, manifest: Manifest, alias: str) -> Release:
    if manifest.state != "succeeded":
        cause = "not every target was built" if manifest.state == "partial" else "it failed"
        raise CalibrantError("not_promotable", cause)

    # It stands in for the job whose engines it kept, and those that it left out were meant to go.
    replaced = None if task.spec.keep_engines is None else manifest.provenance["from_job"]

    def guard(model: Model, alias: str) -> None:
        expecting(replaced)(model, alias)
        if manifest.baseline and manifest.baseline.alias == alias:
            expecting(manifest.baseline.job or "")(model, alias)
        present = model.standing.named.get(alias, "")
        if model.places.get(present, "") > model.places[task.job]:
            raise CalibrantError("alias_moved", f"it names job {present}, which was submitted later")

    # Under the job's own key, so that a repeated attempt does not undo a rollback that came between.
    note, request = "by the job's own spec", f"promote {task.job}"
    return Releaser(Registry(task.store), manifest.name, task.submitted_by, note, request).promote(
        alias, task.job, guard, force="targets_dropped" if replaced else False
    )
