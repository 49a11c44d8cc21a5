"""Which layers stay wider: the noisiest for their work, and after a missed gate as many as it takes."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from calibrant_workers.quantization.thresholds import Thresholds
from calibrant_workers.search.bench import Bench
from calibrant_workers.search.final_graph import Graph, quantized_graph
from calibrant_workers.search.race import trial_in_fp16
from calibrant_workers.search.recipe import Candidate, Recipe, Trial
from calibrant_workers.search.sensitivity import rank_layers

_TRIALS_A_ROUND = 3


def keep_noisy_layers_float(bench: Bench, best: Candidate) -> list[Recipe]:
    """A noisy model also gets shifts before padding, which cost classic TensorRT a graph of its own."""
    trial, notes = best.trial, bench.notes
    if trial is None or best.recipe.precision != "int8" or not trial.is_noisy:
        return []
    if bench.spec.quality.sets_limit and not trial.passed:
        return []  # That is left to recovery, which ranks layers by what the limit rests on.
    quantizer = bench.quantizer(replace(best.recipe, pads=True))
    shares = _shares(bench, [layer.name for layer in quantizer.placement.layers])
    room = sum(shares.values()) - max(
        Thresholds.least_quantized_share, bench.spec.quality.min_quantized_share
    )
    if min(shares.values(), default=1) <= room:
        samples = _ranking_samples(bench, len(shares))
        notes.sensitivity = rank_layers(bench, quantizer, samples, samples)
        # Few samples are sure only of the harmless layers.
        doubtful = in_doubt(notes.sensitivity, shares, room)
        if doubtful and (more := _ranking_samples(bench, len(doubtful))) >= 2 * samples:
            notes.sensitivity = rank_layers(bench, quantizer, more, more, doubtful)
    kept = noisiest(notes.sensitivity, shares, room)
    pads = bool(quantizer.late_shifts.keys() - best.quantizer.late_shifts.keys())
    return [replace(best.recipe, float_layers=kept, pads=pads)] if kept or pads else []


def _shares(bench: Bench, layers: Collection[str]) -> dict[str, float]:
    """Of all multiply-adds."""
    total = max(bench.profile.all_multiply_adds, 1)
    return {name: bench.profile.multiply_adds.get(name, 0) / total for name in layers}


def _ranking_samples(bench: Bench, layers: int) -> int:
    """Each layer takes a run of the whole model."""
    work = layers * bench.profile.all_multiply_adds / sum(bench.samples.sizes)
    return int(np.clip(Thresholds.ranking_multiply_adds / max(work, 1), *Thresholds.ranking_samples))


def in_doubt(sensitivity: Mapping[str, float], shares: Mapping[str, float], room: float) -> list[str]:
    """The layers that more samples may put on either side of the line, and those ahead of them."""
    powers = noise_powers(sensitivity)
    least = sum(powers.values()) * Thresholds.least_noise_share / Thresholds.ranking_doubt
    names = [name for name in _best_first(powers, shares) if shares[name] <= room and powers[name] >= least]
    return names[
        : np.searchsorted(np.cumsum([shares[name] for name in names]), Thresholds.ranking_doubt * room)
    ]


def noisiest(sensitivity: Mapping[str, float], shares: Mapping[str, float], room: float) -> dict[str, str]:
    """The reason for each layer. `shares` are of the multiply-adds, and `room` is how much of them may go."""
    powers = noise_powers(sensitivity)
    left = total = sum(powers.values())
    kept = {}
    for name in _best_first(powers, shares):
        power, share = powers[name], shares[name]
        if (
            share <= room
            and power >= left * max(Thresholds.least_noise_share, Thresholds.least_excess * share)
            and left > Thresholds.enough_noise_power
        ):
            room, left = room - share, left - power
            kept[name] = f"it adds {power / total:.1%} of the noise for {share:.1%} of the multiply-adds"
    return kept if left <= total * 10 ** (-Thresholds.least_gain_db / 10) else {}


def noise_powers(sensitivity: Mapping[str, float]) -> dict[str, float]:
    return {name: 10 ** (-db / 10) for name, db in sensitivity.items()}


def _best_first(powers: Mapping[str, float], shares: Mapping[str, float]) -> list[str]:
    return sorted(powers, key=lambda name: shares[name] / powers[name])


def recover(bench: Bench, graph: Graph) -> Graph:
    """Keep the fewest layers wider that meet the gate, the most sensitive first."""
    assert graph.candidate is not None
    base, missed, log = graph.candidate.recipe, graph.verdict.missed, bench.monitor.log
    log(f"{'; '.join(graph.verdict.misses)}: looking for the layers to keep in {base.format.wider}")
    bench = replace(bench, missed=list(dict.fromkeys(check.key for check in missed)))
    (least, most), quantizer = Thresholds.recovery_samples, graph.candidate.quantizer
    if not base.format.activations:  # No rare value is clipped, so a few samples show what a weight costs.
        least = most = _ranking_samples(bench, len(quantizer.placement.layers))
    elif not all(check.is_sqnr for check in missed):
        least = most // 2
    sensitivity = rank_layers(bench, quantizer, most, least)
    ranked, tried = _may_stay_float(bench, sensitivity), dict[int, Trial]()
    while counts := next_counts(trusted(tried), len(ranked)):
        for count in counts:
            reason = "recovery: quantized alone, it leaves the output at {:.1f} dB"
            added = {name: reason.format(sensitivity[name]) for name in ranked[:count]}
            recipe = replace(base, float_layers={**base.float_layers, **added})
            tried[count] = trial_in_fp16(bench, recipe, graph.profile)
    bench.notes.sensitivity, bench.notes.recovery = sensitivity, list(tried.values())

    def write(trial: Trial) -> Graph:
        return quantized_graph(
            bench, Candidate(trial.recipe, bench.quantizer(trial.recipe), trial), graph.profile
        )

    best = max(tried.values(), key=lambda trial: trial.rank)
    fewest = next((tried[count] for count, passes in sorted(trusted(tried).items()) if passes), best)
    if (recovered := write(fewest)).verdict.missed and fewest is not best:
        log(f"{'; '.join(recovered.verdict.misses)}: keeping more layers in {base.format.wider}")
        return write(best)
    return recovered


def _may_stay_float(bench: Bench, sensitivity: Mapping[str, float]) -> list[str]:
    """The most sensitive first, without those that would leave too little of the work quantized."""
    work, least = bench.profile.multiply_adds, bench.spec.quality.min_quantized_share
    room = sum(work[name] for name in sensitivity) - least * bench.profile.all_multiply_adds
    ranked: list[str] = []
    for name in sensitivity:
        if work[name] <= room and len(ranked) + 1 < len(sensitivity):
            ranked.append(name)
            room -= work[name]
    return ranked


def trusted(trials: Mapping[int, Trial]) -> dict[int, bool]:
    """For each number of float layers tried, whether it can be trusted to meet the gate on other samples.

    A pass is luck where a larger number failed. One within the noise counts if more would gain little.
    """
    best = max((trial.score_db for trial in trials.values()), default=0)
    found: dict[int, bool] = {}
    for count in sorted(trials, reverse=True):
        trial = trials[count]
        is_clear = trial.passed and (trial.is_sure or trial.score_db >= best - Thresholds.recovery_near_db)
        found[count] = is_clear and (trial.is_sure or all(found.values()))
    return found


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
