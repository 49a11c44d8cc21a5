"""The search for one precision. A new algorithm is a module with one step, and a line in STEPS."""

from collections.abc import Callable
from dataclasses import dataclass

from calibrant.hardware.targets import Precision
from calibrant_workers.search.awq import awq_and_gptq
from calibrant_workers.search.bench import Bench
from calibrant_workers.search.builder_variants import VariantGraph, builder_variants
from calibrant_workers.search.final_graph import Graph, to_fp16
from calibrant_workers.search.mixed_precision import keep_noisy_layers_float, recover
from calibrant_workers.search.race import race
from calibrant_workers.search.range_methods import (
    first_ranges,
    method_for_exports,
    other_ranges,
    range_methods,
    recalibrate,
)
from calibrant_workers.search.recipe import Candidate, Recipe
from calibrant_workers.search.refit import refit
from calibrant_workers.search.tune import smooth_quant_and_gptq

# Each proposes recipes that may beat the best candidate so far, the likeliest first.
Step = Callable[[Bench, Candidate], list[Recipe]]
STEPS: list[Step] = [
    smooth_quant_and_gptq,
    range_methods,
    keep_noisy_layers_float,
    refit,
    # Only now, since a few noisy layers would have decided between ranges by chance.
    recalibrate,
    other_ranges,
]
WEIGHT_ONLY_STEPS: list[Step] = [awq_and_gptq]


@dataclass(frozen=True)
class Result:
    graph: Graph
    variants: dict[str, VariantGraph]  # By the name of the builder's variant.
    plain_method: str | None = None  # For the ranges of the model as it is.


def optimize(bench: Bench, precision: Precision) -> Result:
    best = first_ranges(bench, precision)
    has_ranges = best.recipe.format.activations is not None
    for step in STEPS if has_ranges else WEIGHT_ONLY_STEPS:
        if bench.budget and (recipes := step(bench, best)):
            best = race(bench, best, recipes[: bench.budget])
    graph = to_fp16(bench, best)
    if graph.verdict.missed:
        graph = recover(bench, graph)
    if not has_ranges:
        return Result(graph, {})
    variants = {} if graph.verdict.missed else builder_variants(bench, graph)
    return Result(graph, variants, method_for_exports(bench, best))
