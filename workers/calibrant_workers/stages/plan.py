"""Pin a job's model and shards, check them against each other, and choose what to observe."""

from calibrant.errors import CalibrantError
from calibrant.jobs.steps import CALIBRATE_QUEUE, Outcome
from calibrant.record import StoredFile
from calibrant.store.sources import Sources
from calibrant_workers.graph.files import save_model
from calibrant_workers.graph.interface import input_specs, output_specs
from calibrant_workers.graph.normalize import normalize
from calibrant_workers.graph.profiles import resolve_profiles
from calibrant_workers.graph.tensors import float_activations, random_nodes
from calibrant_workers.graph.validity import check_loads
from calibrant_workers.planning.data import Data, DataSurvey
from calibrant_workers.planning.source_model import open_model
from calibrant_workers.quantization.placement import place
from calibrant_workers.shards.reader import ShardReader
from calibrant_workers.stages import collect
from calibrant_workers.stages.planned import Plan, ShardList
from calibrant_workers.stages.state import JobState
from calibrant_workers.stages.task import Task


def run(task: Task) -> Outcome:
    spec = task.spec
    sources = Sources(task.store, task.settings)
    observes_all = spec.observe == "all" or bool({"trt-cache", "ort-table"} & set(spec.exports))
    quantizes = bool(spec.precisions & {"int8", "fp8"})
    path = task.scratch / "model.onnx"
    with open_model(sources, spec.model, spec.model_files, task.scratch) as source:
        model = normalize(source.model, keep_activations=observes_all)
        check_loads(model)
        save_model(model, path)
        observed = place(model, spec.keep_float).tensors if quantizes else []
    if quantizes and not spec.data:
        raise CalibrantError("no_data", "calibration needs sample inputs; give --data")
    inputs = input_specs(model)
    data, eval_data = (
        DataSurvey(sources, ShardReader(inputs, spec), task.scratch).survey(locations)
        if locations
        else Data()
        for locations in (spec.data, spec.eval_data)
    )
    if spec.profiles:
        resolve_profiles(spec.profiles, inputs, data.spans)
    plan = Plan(
        name=spec.model_name,
        model=task.save_model(path),
        inputs=inputs,
        outputs=output_specs(model),
        shards=_save_shards(task, "shards.json", data),
        eval_shards=_save_shards(task, "eval-shards.json", eval_data),
        observed=float_activations(model) if observes_all else observed,
        random_nodes=random_nodes(model),
        provenance={"model": source.provenance},
    )
    state = JobState(plan=plan).warn(*data.warnings, *eval_data.warnings)
    if plan.shards is None:
        return Outcome(then=state.step(task, "sample", CALIBRATE_QUEUE))
    return collect.schedule(
        task, state, model=plan.model, tensors=plan.observed, shards=plan.shards, after="sample"
    )


def _save_shards(task: Task, name: str, data: Data) -> StoredFile | None:
    return task.save(name, ShardList(shards=data.shards)) if data.shards else None
