"""Choose how to quantize for the next precision that has no graph yet."""

from calibrant.jobs.steps import CALIBRATE_QUEUE, Outcome, Step
from calibrant_workers.search.progress import Progress
from calibrant_workers.search.recipe import Recipe
from calibrant_workers.search.trials import Trial, can_split
from calibrant_workers.stages.state import JobState
from calibrant_workers.stages.task import Task
from calibrant_workers.stats.record import load_statistics

METHODS = ("max", "percentile:99.99", "percentile:99.999", "mse", "entropy")


def run(task: Task) -> Outcome:
    state = JobState.of(task)
    if "progress" in task.payload:
        trials = [Trial.model_validate(result.value) for result in task.inputs]
        best = max(trials, key=lambda trial: trial.rank)
        progress = Progress.of(task).replace(trials=trials, best=best.recipe)
        return Outcome(then=progress.step(task, state, "quantize"))

    precision = min(task.spec.precisions - set(state.graphs), key=lambda p: (p != task.spec.precision, p))
    progress = Progress(precision=precision)
    if precision in ("fp16", "fp32") or state.plan.already_quantized:
        return Outcome(then=progress.step(task, state, "quantize"))
    if state.plan.imported_ranges is not None:
        recipes = [Recipe(precision=precision, method="imported", ranges=state.plan.imported_ranges)]
    else:
        statistics = load_statistics(task.store.read(state.calibrations[0].statistics.key))
        methods = METHODS if task.spec.method == "auto" else (task.spec.method,)
        methods = ("mse",) if state.plan.random_nodes and len(methods) > 1 else methods
        recipes = [Recipe.from_statistics(precision, method, statistics) for method in methods]
    stored = [task.save(f"recipe-{number}.json", recipe) for number, recipe in enumerate(recipes)]
    if len(stored) == 1:
        return Outcome(then=progress.replace(best=stored[0]).step(task, state, "quantize"))
    then = progress.step(task, state, "search")
    part = "choosing" if can_split(state) else "all"
    steps = [
        Step(
            stage="evaluate",
            queue=CALIBRATE_QUEUE,
            payload=then.payload | {"recipe": file.model_dump(), "part": part},
            label=recipe.label,
        )
        for recipe, file in zip(recipes, stored, strict=True)
    ]
    return Outcome(parallel=steps, then=then)
