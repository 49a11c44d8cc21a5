"""Pin a job's model and shards, check them against each other, and choose what to observe."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from calibrant.record import StoredFile
from calibrant.spec import JobSpec, uris
from calibrant_workers.collection.collected import ShardList
from calibrant_workers.evaluation.seeding import seed_random_nodes
from calibrant_workers.graph.files import load_model, save_model
from calibrant_workers.graph.plugins import beyond_plugins, runnable_part
from calibrant_workers.graph.rtx import Rtx, start_rtx
from calibrant_workers.graph.tensors import float_activations, random_nodes
from calibrant_workers.pipeline import earlier_job
from calibrant_workers.pipeline.champion import find_champion, require_same_interface
from calibrant_workers.pipeline.state import CollectRequest, FlowState, Plan
from calibrant_workers.pipeline.task import Task
from calibrant_workers.planning import requirements
from calibrant_workers.planning.data import Data
from calibrant_workers.planning.examining import examine
from calibrant_workers.planning.parts import Part, open_parts
from calibrant_workers.planning.survey import Survey, not_tried, observes_all, quantizes
from calibrant_workers.wording import naming


def run(task: Task) -> FlowState:
    if task.spec.model.startswith(uris.JOB):
        return earlier_job.inherit(task)
    spec = task.spec
    asks = spec.targets and requirements.asks_rtx(spec, task.settings.default_runtime)
    with (
        start_rtx(task.scratch) if asks else nullcontext() as rtx,
        open_parts(spec, task.sources, task.settings, task.scratch) as parts,
    ):
        if not parts[1:]:
            return _planned(task, parts[0], rtx)
        states = []
        for part in parts:
            (scratch := task.scratch / f"part-{part.name}").mkdir()
            with naming(part.name):
                states.append(
                    _planned(replace(task, id=f"{task.id}/{part.name}", scratch=scratch), part, rtx)
                )
    task.log(f"part {parts[0].name}")
    return states[0].replace(parts=states)


def _planned(task: Task, part: Part, rtx: Rtx | None) -> FlowState:
    spec, survey, path = part.spec, part.survey, task.scratch / "model.onnx"
    task.progress(0.3)
    measures = examine(part, task.sources, task.settings, task.scratch, partial(_keep, task), rtx)
    requirements.require_data(survey, spec)
    task.progress(0.6)
    save_model(survey.model, path)
    if survey.cache:
        task.log(survey.cache.summary)
    task.progress(0.8)
    skipped = not_tried(survey, spec)
    plan = Plan(
        name=spec.model_name,
        part=part.name,
        generation=survey.generation,
        model=task.save_model(path),
        inputs=survey.inputs,
        outputs=survey.outputs,
        measured_outputs=survey.measured_outputs,
        precisions=sorted(
            spec.precisions - skipped.keys(), key=lambda each: (each != spec.main_precision, each)
        ),
        not_tried=skipped,
        profiles=spec.profiles,
        preprocess=survey.preprocess,
        held_out=bool(survey.eval_data.shards) and not survey.shared_shards,
        observed=_observed(survey, spec),
        already_quantized=survey.already_quantized,
        imported_ranges=survey.cache.ranges if survey.cache else None,
        random_nodes=random_nodes(survey.model),
        metrics=measures.metrics,
        has_baseline=bool(spec.baseline or spec.promote) and not part.name,
        labels=task.save("labels.json", measures.labels),
        transcripts=measures.transcripts and task.save("transcripts.json", measures.transcripts),
        label_facts=measures.facts,
        provenance={"preprocess": None}
        | survey.provenance
        | {"observed": "all" if observes_all(spec) or spec.calib else "quantized"}
        | {"compact_inputs": spec.model_dump(mode="json")["inputs"]},
    )
    if champion := find_champion(task, plan, spec.baseline):  # Before any GPU time is spent.
        require_same_interface(task, plan, champion)
    seeded = plan.model
    if (plan.random_nodes or plan.measured_outputs) and plan.observed:
        seed_random_nodes(model := runnable_part(load_model(path)))
        save_model(model, path := task.scratch / "seeded.onnx")
        seeded = task.save_model(path)
    requests = [
        CollectRequest(into=into, model=seeded, shards=_save_shards(task, into, data), tensors=tensors)
        for into, data, tensors in (
            ("calibration", survey.data, plan.observed),
            ("evaluation", survey.eval_data, []),
        )
        if data.shards
    ]
    return FlowState(plan=plan, to_collect=requests).warn(*survey.warnings)


def _keep(task: Task, shard: Path) -> str:
    task.store.write(key := task.key(shard.name), shard)
    shard.unlink()
    task.progress(0.3)
    return uris.STORE + key


def _observed(survey: Survey, spec: JobSpec) -> list[str]:
    if survey.cache or not spec.data:
        return []
    unseen = {each.name for node in beyond_plugins(survey.model) for each in node.outputs}
    everything = [
        each for each in float_activations(survey.model) if observes_all(spec) and each not in unseen
    ]
    # After an operator that ONNX does not define, a quantized tensor's type may be unknown.
    quantized = survey.placement.tensors if quantizes(spec) and not survey.already_quantized else []
    return list(dict.fromkeys([*everything, *quantized]))


def _save_shards(task: Task, name: str, data: Data) -> StoredFile:
    return task.save(f"{name}-shards.json", ShardList(shards=data.shards))
