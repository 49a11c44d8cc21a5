"""Finding by measurement the nodes that FP16 harms, such as one that takes a large offset from its input.

Usually one run shows that there are none. Otherwise each node's rounding gets a switch, and the nodes are
halved, the worse half first, into groups that are harmless and single nodes that are not.
"""

import heapq
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from calibrant.spec.quality import Quality
from calibrant.system.settings import Settings
from calibrant_workers.arrays import Arrays
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.evaluation.metrics.base import Signature
from calibrant_workers.evaluation.rounding import round_fp16_values
from calibrant_workers.evaluation.scoring import Comparison, MetricConfig
from calibrant_workers.evaluation.simulation import Simulation
from calibrant_workers.evaluation.switches import FP16_SWITCHES, switchable_rounding
from calibrant_workers.inference.session import batches_and_threads
from calibrant_workers.quantization.layers import ALL_PRODUCTS, CONVOLUTIONS
from calibrant_workers.quantization.rewriter import name_of
from calibrant_workers.quantization.scheme import narrow_to_fp16
from calibrant_workers.quantization.thresholds import Thresholds
from calibrant_workers.thread_pool import in_order

Group = tuple[float, int, int]  # The dB with only these nodes in FP16, the first of them, and their end.


def wanted_db(limits: Quality, quantized_db: float | None) -> float:
    """What FP16 alone should reach, beside the noise of quantization where that is known."""
    harmless = (
        Thresholds.fp16_harmless_db
        if quantized_db is None
        else min(quantized_db + Thresholds.fp16_margin_db, Thresholds.fp16_most_asked_db)
    )
    return max(harmless, _needed_db(limits))


def _needed_db(limits: Quality) -> float:
    """A gate on the task alone has no dB of its own."""
    least = max(_gate_db(limits), Thresholds.fp16_ruinous_db)
    return min(least + Thresholds.fp16_margin_db, Thresholds.fp16_most_asked_db)


@dataclass(frozen=True)
class Fp16Trial:
    batches: list[ReferenceBatch]
    signature: Signature
    limits: Quality
    settings: Settings
    scratch: Path
    progress: Callable[[float], None]

    def unsafe_nodes(self, model: ir.Model, peaks: Mapping[str, float], wanted: float) -> dict[str, str]:
        """Return the reason by node name, for those that the rules would turn to FP16."""
        half = model.clone()
        by_rule = narrow_to_fp16(half, peaks, {}).fp32_nodes
        round_fp16_values(half)  # Without the noise of sums, which no node in FP32 would take away.
        if self._measure(self._simulation(half), self.batches) >= wanted:
            return {}
        switchable, nodes = switchable_rounding(model, peaks, by_rule)
        simulation = self._simulation(switchable)
        everything = range(len(nodes))

        def with_fp16(chosen: Collection[int], batches: list[ReferenceBatch] = self.batches) -> float:
            return self._measure(simulation, batches, {FP16_SWITCHES: np.isin(everything, list(chosen))})

        def on_one(number: int, chosen: Collection[int]) -> float:
            return with_fp16(chosen, [self.batches[number]])

        at_once = batches_and_threads(self.settings)[0]
        by_batch = list(
            in_order(lambda number: on_one(number, everything), range(len(self.batches)), at_once)
        )
        worst = partial(on_one, by_batch.index(min(by_batch)))
        groups = _halve((min(by_batch), 0, len(nodes)), lambda some: in_order(worst, some, at_once), wanted)
        alone = {index: db for db, start, stop in groups for index in range(start, stop)}  # The worst first.
        products = {index for index in alone if nodes[index].op_type in (*CONVOLUTIONS, *ALL_PRODUCTS)}
        ruinous = {
            start for db, start, stop in groups if stop - start == 1 and db < self._ruinous_db
        } & products

        # The single nodes stay FP32, then one more group, three more and so on, where that is worth it.
        kept, reached = set[int](), with_fp16(everything)
        singles = sum(db < wanted for db, *_ in groups)
        for more in (2**step - 1 for step in range((len(groups) - singles).bit_length() + 1)):
            if reached >= wanted:
                break
            trying = {index for _, start, stop in groups[: singles + more] for index in range(start, stop)}
            trying -= products - ruinous
            is_spread = more and len(trying) > Thresholds.fp32_share * len(nodes)
            if is_spread and reached >= _needed_db(self.limits):
                break
            if not trying:
                continue
            if (db := with_fp16({*everything} - trying)) >= min(reached + Thresholds.fp16_chance_db, wanted):
                kept, reached = trying, db
        reason = "in FP16 it leaves the output at {:.1f} dB, alone or with its neighbours"
        return {name_of(nodes[index]): reason.format(alone[index]) for index in sorted(kept)}

    @property
    def _ruinous_db(self) -> float:
        """Where an output jumps, as a list of detections does, any rounding may cost much by chance."""
        outputs = self.signature.outputs
        jumps = any(
            each.entries_axis is not None or each.index_parts or "float" not in each.dtype for each in outputs
        )
        return max(
            min(_gate_db(self.limits) + Thresholds.fp16_chance_db, Thresholds.fp16_harmless_db),
            0 if jumps else Thresholds.fp16_ruinous_db,
        )

    def _simulation(self, model: ir.Model) -> Simulation:
        return Simulation(model, self.settings, self.scratch)

    def _measure(
        self, simulation: Simulation, batches: list[ReferenceBatch], switches: Arrays | None = None
    ) -> float:
        self.progress(0)
        comparison = Comparison(MetricConfig(self.signature, Quality()))
        for batch, actual in simulation.run(batches, switches):
            comparison.add(batch, actual)
        return comparison.typical_db


def _halve(whole: Group, measure: Callable[[Sequence[range]], Iterable[float]], wanted: float) -> list[Group]:
    """Return groups that cover all nodes, the worst first."""
    singles, groups = [], [whole]
    for _ in range(Thresholds.most_halvings):
        if not groups or groups[0][0] >= wanted:
            break
        _, start, stop = group = heapq.heappop(groups)
        if stop - start <= 1:
            singles.append(group)
            continue
        halves = range(start, (start + stop) // 2), range((start + stop) // 2, stop)
        for half, db in zip(halves, measure(halves), strict=True):
            heapq.heappush(groups, (db, half.start, half.stop))
    return sorted([*singles, *groups])


def _gate_db(limits: Quality) -> float:
    return max([limits.min_sqnr_db, *(each.min_sqnr_db or 0 for each in limits.outputs.values())])
