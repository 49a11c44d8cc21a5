"""Go on to a folder's next part and, after the last, judge the graphs that were built together."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from calibrant.hardware.targets import QUANTIZED
from calibrant.record import Problem
from calibrant_workers.evaluation.gate import Verdict
from calibrant_workers.pipeline.decoding import Decoding
from calibrant_workers.pipeline.parts import Graphs, built_together, gated_as, has_failed, joint_report
from calibrant_workers.pipeline.state import FlowState, Together
from calibrant_workers.pipeline.task import Task
from calibrant_workers.quantization.activation_profile import ActivationProfile
from calibrant_workers.report.samples import ChangedSample
from calibrant_workers.report.search_record import SearchRecord


def run(task: Task, state: FlowState) -> FlowState:
    state = state.replace(is_built=True)
    parts = [state.replace(parts=[]) if each.plan.part == state.plan.part else each for each in state.parts]
    if any(map(has_failed, parts or [state])):
        return state.replace(parts=parts)
    if waiting := next((each for each in parts if not each.is_built), None):
        task.log(f"part {waiting.plan.part}")
        return waiting.replace(parts=parts)
    generation, sets = state.plan.generation, built_together(task, parts or [state])
    if not (generation and generation.tokenizer and state.reference and sets):
        return state.replace(parts=parts)
    if generation.encoder:
        return _gated(task, state, parts, sets)
    first, precision = (parts or [state])[0], sets[0][0].quality.precision
    shown = task.load(first.search_record, SearchRecord).changed if first.search_record else []
    changed = Decoding(task, parts or [state]).continued([each.model for each in sets[0]], shown, precision)
    return state.replace(parts=parts, together=_together(task, changed))


def _gated(task: Task, state: FlowState, parts: list[FlowState], sets: list[Graphs]) -> FlowState:
    decoding = Decoding(task, parts)

    def worst(among: Sequence[Graphs]) -> tuple[Verdict, list[ChangedSample]]:
        judged = [decoding.transcribed([g.model for g in each], joint_report(parts, each)) for each in among]
        return min(judged, key=lambda each: (not each[0].missed, [m.value for m in each[0].quality.metrics]))

    verdict, changed = worst(sets)
    for wider in _widenings(task, parts, sets) if verdict.missed else ():
        task.log(f"trying {', '.join(str(parts[each].plan.part) for each in wider)} in FP16")
        others = [[parts[n].graphs["fp16"] if n in wider else g for n, g in enumerate(each)] for each in sets]
        if not worst(others)[0].missed:
            cause = "; ".join(verdict.misses)
            parts = [_in_fp16(each, cause) if number in wider else each for number, each in enumerate(parts)]
            return parts[wider[0]].replace(parts=parts)
    parts = [gated_as(part, graph.quality.precision) for part, graph in zip(parts, sets[0], strict=True)]
    has_chosen = any(each.code == "part_kept_float" for part in parts for each in part.warnings)
    together = _together(task, changed).replace(
        quality=verdict.quality.replace(chosen_on_same_samples=has_chosen)
    )
    if verdict.missed:
        message = (
            f"the parts together miss the gate: {'; '.join(verdict.misses)}. The report shows the texts that "
            "changed most. Use a wider precision, or allow more with --metric transcription,max_drop=POINTS"
        )
        together = together.replace(problem=Problem(code="quality_gate", message=message))
    elif not verdict.quality.metrics:
        message = (
            "the float model decodes no word from the evaluation samples, so each part is gated only by "
            "itself; give samples like those that the model will get"
        )
        together = together.replace(problem=Problem(code="quality_unmeasured", message=message))
    elif near := [each.words for each in verdict.checks if not (each.is_sure or each.is_sqnr)]:
        message = (
            f"the parts meet their gate by less than {verdict.quality.samples:,} samples can tell: {near[0]}"
        )
        together = together.replace(problem=Problem(code="gate_within_noise", message=message))
    return state.replace(parts=parts, together=together)


def _together(task: Task, changed: list[ChangedSample]) -> Together:
    return Together(changed=task.save("changed.json", SearchRecord(changed=changed)))


def _widenings(task: Task, parts: list[FlowState], sets: list[Graphs]) -> Iterator[tuple[int, ...]]:
    """The parts that may go to FP16, those that do the least work first. A named precision stays."""
    spec = task.spec
    work = {
        number: task.load(part.activation_profile, ActivationProfile).all_multiply_adds
        / sum(part.reference_samples)
        for number, part in enumerate(parts)
        if any(each[number].quality.precision in QUANTIZED for each in sets)
        and part.activation_profile
        and "fp16" in part.graphs
        and part.graphs["fp16"].quality.passed
    }
    if spec.named_precisions <= {None, "auto"}:
        most = len(work) - (None in spec.named_precisions and not spec.yields_to_fp16)
        choices = (each for count in range(most) for each in combinations(work, count + 1))
        yield from sorted(choices, key=lambda numbers: sum(work[each] for each in numbers))


def _in_fp16(part: FlowState, cause: str) -> FlowState:
    """To be built again, as though its quantized graphs had missed their own gate."""
    graphs = {
        precision: graph
        if precision not in QUANTIZED
        else graph.replace(quality=graph.quality.replace(passed=False))
        for precision, graph in part.graphs.items()
    }
    kept = {path: file for path, file in part.artifacts.items() if path.startswith(("model.fp16", "ranges."))}
    warning = Problem(code="part_kept_float", message=f"it stays in FP16, since with it quantized {cause}")
    return part.replace(graphs=graphs, engines=[], artifacts=kept, is_built=False).warn(warning)
