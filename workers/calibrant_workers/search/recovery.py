"""After a missed gate: keep the fewest layers in FP16 that meet it, the most sensitive first."""

from collections.abc import Collection

from calibrant_workers.evaluation.probing import Findings
from calibrant_workers.search.progress import Trial
from calibrant_workers.search.recipe import Recipe

RANKING_SAMPLES = 128
LEAST_RANKING_SAMPLES = 16
_TRIALS_A_ROUND = 3
_NEAR_DB = 3


def enough(trials: Collection[Trial]) -> dict[int, bool]:
    """For each number of float layers tried, whether it can be trusted to meet the gate on other samples.

    A pass is luck where a larger number failed. One within the noise counts if more would gain little.
    """
    best = max((trial.score_db for trial in trials), default=0)
    trusted: dict[int, bool] = {}
    for trial in sorted(trials, key=lambda trial: -trial.float_layers):
        is_clear = trial.passed and (trial.is_sure or trial.score_db >= best - _NEAR_DB)
        trusted[trial.float_layers] = is_clear and (trial.is_sure or all(trusted.values()))
    return trusted


def next_counts(passed: dict[int, bool], most: int) -> list[int]:
    """Which numbers of float layers to try next, given those tried. None, once the fewest is known."""
    if not passed:
        return sorted({0, min(1, most), most // 4, most})
    if not any(passed.values()):
        return []
    high = min(count for count, passes in passed.items() if passes)
    low = max((count for count in passed if count < high), default=high)
    steps = _TRIALS_A_ROUND + 1
    return sorted({low + (high - low) * step // steps for step in range(1, steps)} - set(passed))


def may_stay_float(sensitivity: dict[str, float], found: Findings, least_share: float) -> list[str]:
    """The most sensitive first, without those that would leave too little of the work quantized."""
    work = found.multiply_adds
    spare = sum(work[name] for name in sensitivity) - least_share * found.all_multiply_adds
    ranked: list[str] = []
    for name in sensitivity:
        if work[name] <= spare and len(ranked) + 1 < len(sensitivity):
            ranked.append(name)
            spare -= work[name]
    return ranked


def keeping(recipe: Recipe, layers: list[str], sensitivity: dict[str, float]) -> Recipe:
    reason = "recovery: quantized alone, it leaves the output at {:.1f} dB"
    added = {name: reason.format(sensitivity[name]) for name in layers}
    return recipe.replace(float_layers=recipe.float_layers | added)
