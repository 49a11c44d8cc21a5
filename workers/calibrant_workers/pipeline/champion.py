"""The job that an alias names, and what a new job has to keep of it."""

from typing import Any

from calibrant.artifacts.interface import changed_tensors
from calibrant.errors import CalibrantError
from calibrant.manifest import Manifest
from calibrant.store.preprocessing import changed_preprocessing, preprocess_of
from calibrant.store.published import read_manifest
from calibrant.store.registry import Registry
from calibrant_workers.pipeline.state import Plan
from calibrant_workers.pipeline.task import Task


def find_champion(task: Task, plan: Plan, alias: str | None) -> Manifest | None:
    """None for no alias, and where the job is to be the first that it names."""
    registry = Registry(task.store)
    if alias is None:
        return None
    if alias == task.spec.promote and not (
        (model := registry.find(plan.name)) and alias in model.standing.named
    ):
        return None
    job = registry.model(plan.name, lambda name: False).resolve(alias)
    if (manifest := read_manifest(task.store, job)) is None and alias == task.spec.baseline:
        raise CalibrantError(
            "not_published", f"the files of job {job}, {plan.name}@{alias}, have been removed"
        )
    return manifest


def calling(task: Task, plan: Plan) -> dict[str, Any]:
    """The part of its provenance that says how the job is called."""
    spec = task.spec.model_dump(mode="json", include={"preprocess", "inputs"}, exclude_defaults=True)
    return plan.provenance | plan.model_dump(include={"inputs", "outputs"}) | {"spec": spec}


def incomparable(task: Task, plan: Plan, champion: Manifest) -> str:
    """What keeps it from running on the job's samples. Pictures can be prepared again, in its own way."""
    theirs, own = champion.provenance, calling(task, plan)
    steps = [each for each in (preprocess_of(theirs), plan.preprocess) if each]
    is_fixed = any(each.tokenizer or each.sample_rate for each in steps) or bool(
        steps and steps[0].config and "preprocess" not in theirs
    )
    return "; ".join(
        [*changed_tensors(theirs, own), *(changed_preprocessing(theirs, own) if is_fixed else ())]
    )


def require_same_interface(task: Task, plan: Plan, champion: Manifest) -> None:
    if changed := incomparable(task, plan, champion):
        raise CalibrantError(
            "interface_changed",
            f"the model is not called as {plan.name}@{task.spec.baseline} ({champion.job}) is: {changed}. "
            "Export it as before, or submit it without a baseline and force its promotion",
        )
