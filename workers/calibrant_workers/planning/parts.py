"""Opening a job's model as its graphs: one for a file, and for a folder each with what the folder says."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any

from onnxruntime import InferenceSession

from calibrant.errors import CalibrantError
from calibrant.record import Problem
from calibrant.sources.model_folder import (
    CONFIG,
    GENERATION,
    MERGED,
    PROCESSOR,
    STEP,
    TOKENIZER,
    choose_graphs,
)
from calibrant.sources.reader import SourceFile, Sources
from calibrant.spec import JobSpec
from calibrant.spec.data import ARRAY_SUFFIXES, AUDIO_SUFFIXES, PICTURE_SUFFIXES, TEXT_SUFFIXES, Preprocess
from calibrant.spec.metrics import Metric
from calibrant.system.settings import Settings
from calibrant_workers.arrays import Arrays
from calibrant_workers.evaluation.generation import Generation, own_spec, transcription_of
from calibrant_workers.evaluation.generator import Generator
from calibrant_workers.evaluation.labels.files import read_bytes
from calibrant_workers.graph.decoders import take_branch
from calibrant_workers.graph.files import save_to_run
from calibrant_workers.inference.session import open_session
from calibrant_workers.planning.generation import default_profiles, find_generation, refuse_raw_data
from calibrant_workers.planning.requirements import require_samples
from calibrant_workers.planning.source_model import SourceModel, open_model
from calibrant_workers.planning.survey import Survey, survey_model
from calibrant_workers.raw.feeding import Feeder
from calibrant_workers.wording import naming

Folder = dict[str, SourceFile]

_TABLES = {".parquet", *TEXT_SUFFIXES}
# These name one graph's tensors or nodes, or run it beside another.
_FOR_ONE_GRAPH: dict[str, Any] = dict.fromkeys(
    ("profiles", "inputs", "calib", "keep_float", "baseline"), True
)
_LIMITS_FOR_ONE_GRAPH = {"outputs", "min_agreement", "min_accuracy"}


@dataclass(frozen=True)
class Part:
    name: str | None  # None for a model's only graph.
    source: SourceModel
    spec: JobSpec  # As it holds for this graph.
    survey: Survey
    transcription: Metric | None = None  # Of all parts together, if this one's samples are what they decode.


@contextmanager
def open_parts(
    spec: JobSpec, sources: Sources, settings: Settings, scratch: Path, *, expects_data: bool = False
) -> Iterator[list[Part]]:
    with ExitStack() as stack:
        if (folder := sources.folder(spec.model)) is None:
            source = stack.enter_context(open_model(sources, spec.model, spec.model_files, scratch))
            parts = [Part(None, source, spec, survey_model(source, spec, expects_data=expects_data))]
        else:
            graphs = choose_graphs(
                folder, spec.model, lambda path: read_bytes(sources, folder[path], scratch)
            )
            if len(graphs) > 1:
                _refuse_options_for_one_graph(spec)
            parts = []
            for name, path in graphs.items():
                with naming(name if len(graphs) > 1 else None):
                    source = stack.enter_context(_open_graph(name, path, folder, spec, sources, scratch))
                    survey = survey_model(source, spec, expects_data=expects_data)
                parts.append(Part(name, source, spec, survey))
            parts = _described(parts, folder, sources, settings.replace(device="cpu"), scratch)
        if spec.context_length and (spec.profiles or not parts[0].survey.generation):
            cause = "`profiles` are given" if spec.profiles else "the model is no decoder's folder"
            message = f"context_length does not shape the engines, since {cause}"
            parts[0].survey.warnings.append(Problem(code="option_ignored", message=message))
        yield parts


def _refuse_options_for_one_graph(spec: JobSpec) -> None:
    given = [*spec.model_dump(include=_FOR_ONE_GRAPH, exclude_defaults=True)]
    given += [
        f"quality.{each}"
        for each in spec.quality.model_dump(include=_LIMITS_FOR_ONE_GRAPH, exclude_defaults=True)
    ]
    if given:
        message = (
            f"{spec.model} has several parts, and {given[0]} is for one graph; leave it out, or name one file"
        )
        raise CalibrantError("invalid_spec", message)


@contextmanager
def _open_graph(
    name: str, path: str, folder: Folder, spec: JobSpec, sources: Sources, scratch: Path
) -> Iterator[SourceModel]:
    base, main = PurePosixPath(path).parent, folder[path]
    # An uploaded file has nothing beside it but what its folder lists.
    listed = {
        str(PurePosixPath(each).relative_to(base)): file.uri
        for each, file in folder.items()
        if file.sha256 and PurePosixPath(each).is_relative_to(base)
    }
    with open_model(sources, main.uri, listed | spec.model_files, scratch) as source:
        is_merged = PurePosixPath(path).name.startswith(MERGED)
        yield (
            replace(source, load=lambda: take_branch(source.load(), with_past=name == STEP))
            if is_merged
            else source
        )


def _described(
    parts: list[Part], folder: Folder, sources: Sources, settings: Settings, scratch: Path
) -> list[Part]:
    spec, surveys = parts[0].spec, {str(part.name): part.survey for part in parts}
    generation = _generation(surveys, folder, spec, sources, scratch)
    places = [*spec.data, *spec.eval_data]
    suffixes = {PurePosixPath(file.name).suffix.lower() for file in sources.expand(places)}
    # An archive may hold pictures, but no text or sound.
    raw = set() if suffixes & ARRAY_SUFFIXES else suffixes
    if not generation and raw & {*_TABLES, *AUDIO_SUFFIXES, *PICTURE_SUFFIXES}:
        refuse_raw_data(surveys, spec.model)

    @cache
    def session(name: str) -> InferenceSession:
        save_to_run(surveys[name].model.clone(), path := scratch / f"decoding-{name}.onnx")
        return open_session(path, settings)

    described, encoded = [], dict[bytes, Arrays]()
    for part in parts:
        name, survey = str(part.name), part.survey
        part = replace(part, name=name if parts[1:] else None)
        steps = _preprocess(spec.preprocess, parts[0].survey if generation else survey, folder, raw)
        own = own_spec(spec, part.name, generation).reading_with(steps)
        if generation:
            generator = Generator(generation, {key: each.inputs for key, each in surveys.items()}, session)
            survey.generation = generation
            survey.feeder = partial(Feeder, generator, name, steps.max_length if steps else None, encoded)
            profiles = spec.profiles or default_profiles(name, surveys, generation, spec.batch_size or 1)
            own = own.model_copy(update={"profiles": profiles})
            if places and name == generation.prompt and not generation.encoder:
                own = _with_perplexity(own)
            if name == generation.encoder:
                part = replace(part, transcription=_transcription(spec, generation))
        described.append(replace(part, spec=own))
    return described


def _generation(
    surveys: dict[str, Survey], folder: Folder, spec: JobSpec, sources: Sources, scratch: Path
) -> Generation | None:
    names = [name for name in (CONFIG, GENERATION) if name in folder]
    try:
        files = [json.loads(read_bytes(sources, folder[name], scratch)) for name in names]
        config = {key: value for file in files for key, value in file.items() if value is not None}
        generation = find_generation(surveys, config, spec)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)[:300]
        message = (
            f"{' or '.join(names) or CONFIG} of {spec.model} cannot be used: {cause}; export the model again"
        )
        raise CalibrantError("invalid_model", message) from None
    given = spec.preprocess and spec.preprocess.tokenizer
    return generation and generation.replace(tokenizer=sources.pin(given) if given else folder.get(TOKENIZER))


def _preprocess(given: Preprocess | None, survey: Survey, folder: Folder, raw: set[str]) -> Preprocess | None:
    """With the folder's tokenizer or processor, if the data is raw and the spec names neither."""
    if not raw or (given and (given.sources or given.sample_rate)):
        return given
    inputs = {each.name for each in survey.inputs}
    takes_text = "input_ids" in inputs
    field, name = ("tokenizer", TOKENIZER) if takes_text else ("config", PROCESSOR)
    if takes_text and raw.isdisjoint(_TABLES):
        return given
    if name not in folder and (takes_text or ("input_features" in inputs and raw & AUDIO_SUFFIXES)):
        kind, flag = ("fast tokenizer", "--tokenizer") if takes_text else ("processor", "--preprocess")
        message = f"the model's folder has no {name}; name one that has, save a {kind} there, or give {flag}"
        raise CalibrantError("invalid_preprocess", message)
    own = {key: getattr(given, key) for key in given.given} if given else {}
    return Preprocess.model_validate(own | {field: folder[name].uri}) if name in folder else given


def _transcription(spec: JobSpec, generation: Generation) -> Metric:
    require_samples(spec)
    if (spec.data or spec.eval_data) and not generation.tokenizer:
        message = (
            f"{spec.model} has no {TOKENIZER} to read its decoder's tokens by; save a fast tokenizer into it"
        )
        raise CalibrantError("invalid_preprocess", message)
    return transcription_of(spec)


def _with_perplexity(spec: JobSpec) -> JobSpec:
    if any(each.type == "perplexity" for each in spec.quality.metrics):
        return spec
    metrics = [*spec.quality.metrics, Metric(type="perplexity")]
    return spec.model_copy(update={"quality": spec.quality.model_copy(update={"metrics": metrics})})
