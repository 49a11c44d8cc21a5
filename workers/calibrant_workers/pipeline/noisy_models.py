"""The search's last phases, for an INT8 model that tuning has left noisy."""

from collections.abc import Iterable

from calibrant_workers.evaluation.probing import Findings
from calibrant_workers.pipeline.recipes import best_recipe, quantizer_for, race_tuned
from calibrant_workers.pipeline.state import FlowState, RankRequest
from calibrant_workers.pipeline.task import Task
from calibrant_workers.search import sparing
from calibrant_workers.search.recipe import Recipe
from calibrant_workers.search.variants import SAMPLE_MAX


class _Work:
    """The multiply-adds of these layers on the evaluation samples."""

    def __init__(self, task: Task, state: FlowState, layers: Iterable[str]) -> None:
        assert state.findings is not None
        found = task.load(state.findings, Findings)
        total = max(found.all_multiply_adds, 1)
        least = max(sparing.LEAST_SHARE, task.spec.quality.min_quantized_share)
        self.a_sample = total / sum(state.reference_samples)
        self.shares = {name: found.multiply_adds.get(name, 0) / total for name in layers}
        self.room = sum(self.shares.values()) - least


def rank_layers(task: Task, state: FlowState, budget: int) -> FlowState | None:
    if not _is_noisy(task, state):
        return None
    recipe, layers = _with_pads(task, state)
    work = _Work(task, state, layers)
    if min(work.shares.values(), default=1) > work.room:
        return None
    return _rank(task, state, recipe, layers, sparing.ranking_samples(len(layers), work.a_sample))


def rank_contenders(task: Task, state: FlowState, budget: int) -> FlowState | None:
    """A large model's layers were ranked on few samples, which are sure only of the harmless ones."""
    if not (sensitivity := state.search.sensitivity):
        return None
    work = _Work(task, state, sensitivity)
    names = sparing.contenders(sensitivity, work.shares, work.room)
    samples = sparing.ranking_samples(len(names), work.a_sample)
    if not names or samples < 2 * sparing.ranking_samples(len(sensitivity), work.a_sample):
        return None
    recipe, layers = _with_pads(task, state)
    return _rank(task, state, recipe, [name for name in layers if name in names], samples)


def try_sparing(task: Task, state: FlowState, budget: int) -> FlowState | None:
    """The smoothed candidates race again, since the noise of the spared layers decided between them."""
    if not _is_noisy(task, state):
        return None
    work, pads = _Work(task, state, state.search.sensitivity), _with_pads(task, state)[0].pads
    if not (spared := sparing.spared(state.search.sensitivity, work.shares, work.room)) and not pads:
        return None
    tried, best = (task.load(trial.recipe, Recipe) for trial in state.search.trials), best_recipe(task, state)
    recipes = [best, *(each for each in tried if each.method == SAMPLE_MAX and each != best)]
    return race_tuned(
        task, state, [each.replace(float_layers=spared, pads=pads) for each in recipes[:budget]]
    )


def refit_layers(task: Task, state: FlowState, budget: int) -> FlowState | None:
    """Only convolutions: a transformer's inputs have too few dimensions to spare."""
    if not state.search.sensitivity or not (recipe := best_recipe(task, state)).tuned:
        return None
    layers = quantizer_for(task, state, recipe).placement.layers
    near = sparing.after_the_noisiest([layer.name for layer in layers], state.search.sensitivity)
    names = [layer.name for layer in layers if layer.name in near and layer.op == "Conv"]
    return state.replace(to_refit=names) if names else None


def _is_noisy(task: Task, state: FlowState) -> bool:
    """A missed limit of the user's is left to recovery, which ranks layers by what that limit rests on."""
    best = state.search.best_trial
    if best is None or state.waiting_precisions[0] != "int8" or best.least_db >= sparing.HARD_DB:
        return False
    return best.passed or not task.spec.quality.sets_limit


def _with_pads(task: Task, state: FlowState) -> tuple[Recipe, list[str]]:
    """The best recipe, with Pads if the model has a use for any, and its layers in their order."""
    recipe = best_recipe(task, state)
    quantizer = quantizer_for(task, state, recipe.replace(pads=True))
    return recipe.replace(pads=bool(quantizer.padded)), [layer.name for layer in quantizer.placement.layers]


def _rank(task: Task, state: FlowState, recipe: Recipe, layers: list[str], samples: int) -> FlowState:
    request = RankRequest(
        recipe=task.save("ranked.json", recipe),
        layers=layers,
        samples=samples,
        least_samples=samples,
        known={name: db for name, db in state.search.sensitivity.items() if name not in layers},
    )
    return state.replace(to_rank=request)
