"""Try one candidate on the evaluation samples."""

from calibrant.jobs.steps import Outcome
from calibrant.record import StoredFile
from calibrant_workers.graph.files import save_model
from calibrant_workers.search.recipe import Recipe
from calibrant_workers.search.trials import Trial, compare
from calibrant_workers.stages.state import JobState
from calibrant_workers.stages.task import Task


def run(task: Task) -> Outcome:
    state, stored = JobState.of(task), StoredFile.model_validate(task.payload["recipe"])
    recipe, path = task.load(stored, Recipe), task.scratch / "candidate.onnx"
    save_model(recipe.quantizer(task, state).graph(), path)
    comparison = compare(task, state, path, task.payload["part"])
    trial = Trial(
        label=recipe.label,
        recipe=stored,
        samples=comparison.samples,
        sqnr_db=comparison.sqnr_db,
        agreement=comparison.agreement,
        margin_db=comparison.margin_db,
        passed=not comparison.misses,
    )
    task.log(f"{trial.label}: {trial.sqnr_db} dB")
    return Outcome(value=trial.model_dump())
