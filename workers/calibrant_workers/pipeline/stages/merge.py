"""Decide which shards to leave out, then add up the statistics of the rest."""

from itertools import chain, islice

from calibrant.record import Problem
from calibrant_workers.collection.collected import Collected, CollectedGroup, LeftOut, Selection, ShardList
from calibrant_workers.collection.screening import Exclusion, Screening, screen
from calibrant_workers.pipeline import shard_records
from calibrant_workers.pipeline.state import FlowState, MergeRequest
from calibrant_workers.pipeline.task import Task
from calibrant_workers.signature import join_spans

_MOST_LEFT_OUT = 1000


def run(task: Task, state: FlowState) -> FlowState:
    assert state.to_merge is not None
    into, keys, selection = state.to_collect[0].into, state.to_merge.keys, state.to_merge.selection
    if selection is None:
        groups = [CollectedGroup.model_validate_json(each) for each in shard_records.read_all(task, keys)]
        subject = f"{into} data"
        screening = screen([result for group in groups for result in group.results], task.spec, subject)
        selection, keys = _describe(task, groups, screening, subject), _records_to_add(groups, screening)
        state = state.warn(*screening.warnings, *_mixed_hardware(selection))
    if len(keys) > shard_records.FAN_IN:
        return state.replace(to_merge=MergeRequest(keys=keys, selection=selection))
    collected = Collected(statistics=shard_records.add_up(task, keys), **dict(selection))
    return state.replace(to_collect=state.to_collect[1:], to_merge=None, **{into: collected})


def _describe(task: Task, groups: list[CollectedGroup], screening: Screening, subject: str) -> Selection:
    whole_first = sorted(screening.exclusions, key=lambda exclusion: exclusion.reason is None)
    providers = {repr(sorted(group.provider.items())): group.provider for group in groups}
    samples = [result.summary.samples for result in screening.kept]
    selection = Selection(
        kept=task.save(
            "kept.json", ShardList(shards=[each.source for each in screening.kept], samples=samples)
        ),
        samples=sum(samples),
        shards=len(screening.kept),
        reused_shards=sum(result.reused for result in screening.kept),
        left_out=list(islice(chain.from_iterable(map(_left_out, whole_first)), _MOST_LEFT_OUT)),
        left_out_count=sum(1 if each.reason else each.result.summary.bad_samples for each in whole_first),
        spans=join_spans(result.summary.spans for result in screening.kept),
        providers=[providers[key] for key in sorted(providers)],
    )
    shards = f"{selection.shards:,} shard{'s' * (selection.shards != 1)}"
    reused = f", {selection.reused_shards:,} of them reused" if selection.reused_shards else ""
    task.log(f"{subject}: {selection.samples:,} samples from {shards}{reused}")
    return selection


def _left_out(exclusion: Exclusion) -> list[LeftOut]:
    name = exclusion.result.source.name
    if exclusion.reason:
        return [LeftOut(shard=name, reason=exclusion.reason)]
    return [LeftOut(shard=name, sample=index, reason=why) for index, why in exclusion.result.summary.left_out]


def _mixed_hardware(selection: Selection) -> list[Problem]:
    if len(selection.providers) < 2:
        return []
    devices = ", ".join(
        f"{each['device']} with ONNX Runtime {each['onnxruntime']}" for each in selection.providers
    )
    message = (
        f"statistics came from unlike workers ({devices}), so another run may give slightly other ranges"
    )
    return [Problem(code="mixed_hardware", message=message)]


def _records_to_add(groups: list[CollectedGroup], screening: Screening) -> list[str]:
    """A group's own sum stands for it, unless that holds samples of a shard that is left out."""
    kept = {result.source.uri for result in screening.kept}
    keys = []
    for group in groups:
        counted = [result for result in group.results if result.summary.samples]
        own = [result.record for result in counted if result.record and result.source.uri in kept]
        keys += [group.total.key] if own and len(own) == len(counted) else own
    return keys
