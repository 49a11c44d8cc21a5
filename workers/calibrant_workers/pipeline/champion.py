"""The job that a spec's `baseline` names, and what the new job has to keep of it."""

from calibrant.artifacts.interface import changed_tensors
from calibrant.errors import CalibrantError
from calibrant.manifest import Manifest
from calibrant.store.published import read_manifest
from calibrant.store.registry import Registry
from calibrant_workers.pipeline.state import Plan
from calibrant_workers.pipeline.task import Task


def find_champion(task: Task, plan: Plan) -> Manifest | None:
    """None without a baseline, and where the job is to be the first that the alias names."""
    alias, registry = task.spec.baseline, Registry(task.store)
    if alias is None:
        return None
    if alias == task.spec.promote and not (
        (model := registry.find(plan.name)) and alias in model.standing.named
    ):
        return None
    job = registry.model(plan.name, lambda name: False).resolve(alias)
    if (manifest := read_manifest(task.store, job)) is None:
        raise CalibrantError(
            "not_published", f"the files of job {job}, {plan.name}@{alias}, have been removed"
        )
    return manifest


def require_same_interface(task: Task, plan: Plan, champion: Manifest) -> None:
    if changed := "; ".join(
        changed_tensors(champion.provenance, plan.model_dump(include={"inputs", "outputs"}))
    ):
        raise CalibrantError(
            "interface_changed",
            f"the model is not called as {plan.name}@{task.spec.baseline} ({champion.job}) is: {changed}. "
            "Export it as before, or submit it without a baseline and force its promotion",
        )
