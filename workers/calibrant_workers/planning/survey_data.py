"""What a few of a job's shards show, once its raw files have been turned into shards."""

from dataclasses import replace
from itertools import chain
from pathlib import Path

from calibrant.errors import CalibrantError
from calibrant.record import Problem
from calibrant.sources.reader import Sources
from calibrant.spec import JobSpec
from calibrant.spec.data import FOLDER_LABELS, Preprocess
from calibrant_workers.graph.text_inputs import with_tokens
from calibrant_workers.planning.data import Data, DataSurvey, is_picture
from calibrant_workers.planning.data_files import find_data
from calibrant_workers.planning.raw_data import Converted, Keep, RawData
from calibrant_workers.planning.survey import Survey
from calibrant_workers.planning.ultralytics import overridden, own_preprocess
from calibrant_workers.raw.fields import refuse_idle_fields
from calibrant_workers.shards.reader import ShardReader


def survey_data(survey: Survey, spec: JobSpec, sources: Sources, scratch: Path, keep: Keep) -> JobSpec:
    """Return the spec with what a dataset and the model's metadata add to it."""
    found = find_data(spec, sources, survey.model.metadata_props, survey.inputs)
    spec, survey.label_files = found.spec, found.labels
    places, steps = (spec.data, spec.eval_data), spec.preprocess
    survey.inputs = with_tokens(survey.model, survey.inputs, scratch)
    if any(map(is_picture, chain(*found.sets))):
        own = own_preprocess(survey.model.metadata_props, survey.inputs, has_dataset=found.has_dataset)
        survey.warnings += overridden(own, steps)
        steps = steps or own
    raw = RawData(sources, survey.signature, spec.reading_with(steps), scratch, keep, survey.feeder)
    survey.preprocess, converted = raw.preprocess, raw.convert(found.sets)
    reader = ShardReader(survey.inputs, spec.reading_with(raw.preprocess))
    shards = DataSurvey(sources, reader, scratch)
    survey.data, survey.eval_data = (
        replace(shards.survey(each.files, ", ".join(where)), packed=each.packed, is_raw=each.is_raw)
        if where
        else Data()
        for each, where in zip(converted, places, strict=True)
    )
    if spec.preprocess and (survey.data.example or survey.eval_data.example):
        refuse_idle_fields(
            spec.preprocess, _kinds_of_data(survey, [each for each in converted if each.is_raw])
        )
    if spec.batch_size and (fixed := reader.layout.fixed_batch) not in (None, spec.batch_size):
        message = f"batch_size is not used, since the model takes batches of {fixed} only"
        survey.warnings.append(Problem(code="option_ignored", message=message))
    survey.warnings += [warning for each in converted for warning in each.warnings]
    survey.warnings += [*found.warnings, *survey.data.warnings, *survey.eval_data.warnings]
    survey.provenance |= raw.described(has_pictures=survey.data.has_pictures or survey.eval_data.has_pictures)
    _check_labels(spec, survey.eval_data if spec.eval_data else survey.data)
    return spec


def _kinds_of_data(survey: Survey, made: list[Converted]) -> list[str]:
    steps = survey.preprocess or Preprocess()
    found = {
        "pictures": survey.data.has_pictures or survey.eval_data.has_pictures,
        "sound": made and steps.sample_rate,
        "text": made and steps.tokenizer,
        "tables": any(not each.packed for each in made),
        "label lists": survey.label_files,
    }
    return [kind for kind, is_there in found.items() if is_there]


def _check_labels(spec: JobSpec, data: Data) -> None:
    if data.is_raw:  # A table's first rows may be unlabelled.
        return
    if spec.label_key not in (None, FOLDER_LABELS) and data.example is not None and not data.has_labels:
        raise CalibrantError(
            "data_mismatch",
            f'label_key is "{spec.label_key}", but shard {data.shards[0].name} has no such array',
        )
