"""Writing ranges.json."""

from calibrant.ranges import Ranges, TensorRange
from calibrant_workers.quantization.scheme import Quantizer
from calibrant_workers.search.recipe import Recipe
from calibrant_workers.stats.histogram import Statistics, TensorStats
from calibrant_workers.stats.methods import derive_amax


def describe_ranges(
    statistics: Statistics, method: str, recipe: Recipe | None, quantizer: Quantizer | None
) -> Ranges:
    scales = quantizer.scales if quantizer else {}
    imported = recipe.ranges if recipe and recipe.method == "imported" else {}
    tensors = {}
    for name in (*imported, *statistics):
        stats = statistics.get(name, TensorStats())
        because = recipe.float_tensors.get(name) if recipe else None
        tensors[name] = TensorRange(
            amax=imported.get(name) if imported else derive_amax(stats, method),
            min=stats.min,
            max=stats.max,
            count=stats.count,
            nan=stats.nan,
            posinf=stats.posinf,
            neginf=stats.neginf,
            quantized=name in scales,
            scale=scales.get(name),
            float_because=because and f"it {because}",
        )
    return Ranges(method=method, tensors=tensors)
