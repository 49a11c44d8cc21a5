"""A folder that stands for the Ultralytics dataset whose file it holds."""

import posixpath
from pathlib import PurePosixPath

from calibrant.errors import CalibrantError
from calibrant.record import Problem
from calibrant.sources.datasets import NamedFiles, is_dataset, is_description, names_files
from calibrant.sources.reader import SourceFile, Sources
from calibrant.spec import JobSpec
from calibrant.spec.data import ARRAY_SUFFIXES
from calibrant_workers.signature import TensorSpec

_SHARDS = (*ARRAY_SUFFIXES, ".tar", ".tgz")


def dataset_in(
    uri: str, spec: JobSpec, sources: Sources, inputs: list[TensorSpec], warnings: list[Problem]
) -> list[SourceFile]:
    """The files that naming its .yaml gives, or none if the job says how to read loose pictures."""
    # By their names, since an uploaded file's address does not show its folder.
    files = {} if names_files(uri, spec) else {f"/{each.name}": each for each in sources.expand([uri])}
    named = NamedFiles(
        lambda place: [each for each in files if f"{each}/".startswith(f"{place}/")],
        lambda each: sources.list_bytes(files[each]),
    )
    tops = [
        each for each in files if is_dataset(each) and each.count("/") == 2 and files[each].size < 1 << 20
    ]
    found = [each for each in tops if is_description(named.read(each))]
    if not found or any(each.lower().endswith(_SHARDS) for each in files):
        return []
    path, *others = [each for each in found if PurePosixPath(each).stem == "data"] or found
    folder, name = posixpath.split(path[1:])
    fix = f"name {name} in place of its folder"
    if cause := _own_reading(spec, inputs):
        message = f"{folder} is read as loose pictures, with its splits mixed, since {cause}"
        warnings.append(Problem(code="labels_unused", message=f"{message}; to use the dataset, {fix}"))
        return []
    if others:
        raise CalibrantError(
            "invalid_dataset", f"{folder} holds {len(found)} datasets; name one, as {path[1:]}"
        )
    try:
        places = named.of(path, spec.model_copy(update={"data": [path] * (uri in spec.data)}))
        return [files[each].replace(name=f"{name}/{place}") for place, each in places.items()]
    except KeyError as error:
        raise CalibrantError("not_found", f"{name} names {error}, and there is no such file") from None
    except CalibrantError as error:
        if error.code != "invalid_dataset":
            raise
        raise CalibrantError(error.code, f"{error}; if they lie outside {folder}, {fix}") from None


def _own_reading(spec: JobSpec, inputs: list[TensorSpec]) -> str | None:
    if spec.preprocess:
        return "the job has its own preprocess"
    if spec.label_key or any(each.labels or each.label_key for each in spec.quality.metrics):
        return "the job has its own labels"
    return (
        "the model takes pixels as they are" if any(each.dtype.endswith("int8") for each in inputs) else None
    )
