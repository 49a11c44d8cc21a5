"""Propose the next numbers of layers to keep in FP16, or settle on the fewest that met the gate."""

from calibrant_workers.evaluation.probing import Findings
from calibrant_workers.pipeline.recipes import best_recipe, propose
from calibrant_workers.pipeline.state import FlowState
from calibrant_workers.pipeline.task import Task
from calibrant_workers.search.recovery import enough, keeping, may_stay_float, next_counts


def run(task: Task, state: FlowState) -> FlowState:
    assert state.findings is not None
    sensitivity, found = state.search.sensitivity, task.load(state.findings, Findings)
    ranked = may_stay_float(sensitivity, found, task.spec.quality.min_quantized_share)
    base = best_recipe(task, state)
    spared = len(base.float_layers)
    tried = {trial.float_layers - spared: trial for trial in state.search.recovery or []}
    trusted = {count - spared: is_enough for count, is_enough in enough(tried.values()).items()}
    if wanted := next_counts(trusted, len(ranked)):
        return propose(task, state, *([keeping(base, ranked[:count], sensitivity)] for count in wanted))
    best = max(tried.values(), key=lambda trial: trial.rank)
    chosen = next((tried[count] for count in sorted(tried) if trusted[count]), best)
    return state.with_search(best=chosen.recipe, last_resort=None if chosen is best else best.recipe)
