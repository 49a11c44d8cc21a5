"""The files of a job's data and labels, with those that a dataset or a list names."""

from collections.abc import Mapping
from dataclasses import dataclass

from calibrant.record import Problem
from calibrant.sources.datasets import is_dataset
from calibrant.sources.reader import SourceFile, Sources
from calibrant.spec import JobSpec
from calibrant_workers.planning.dataset_folders import dataset_in
from calibrant_workers.planning.ultralytics import with_box_labels
from calibrant_workers.signature import TensorSpec


@dataclass(frozen=True)
class DataFiles:
    spec: JobSpec  # With the evaluation data and the metric that a dataset gives.
    sets: list[list[SourceFile]]  # For calibration, and for evaluation.
    labels: dict[str, list[SourceFile]]  # By a metric's `labels`.
    warnings: list[Problem]
    has_dataset: bool


def find_data(
    spec: JobSpec, sources: Sources, metadata: Mapping[str, str], inputs: list[TensorSpec]
) -> DataFiles:
    datasets, warnings = {}, list[Problem]()
    places = dict.fromkeys([*spec.data, *spec.eval_data])
    for uri in places | dict.fromkeys(filter(None, (each.labels for each in spec.quality.metrics))):
        if is_dataset(uri):
            datasets[uri] = sources.expand_for(spec, [uri])
        elif uri in places and (named := dataset_in(uri, spec, sources, inputs, warnings)):
            datasets[uri] = named
    if not spec.eval_data:  # A dataset gives that too.
        spec = spec.model_copy(update={"eval_data": [uri for uri in spec.data if uri in datasets]})

    def expand(locations: list[str], *parts: str) -> list[SourceFile]:
        """Of a dataset, the first of these parts that it has."""
        files = sources.expand_for(spec, [uri for uri in locations if uri not in datasets])
        for dataset in filter(None, map(datasets.get, locations)):
            by_part = ([file for file in dataset if file.name.split("/")[1] == part] for part in parts)
            files += next(filter(None, by_part), [])
        return files

    sets = expand(spec.data, "train", "val"), expand(spec.eval_data, "val")
    if datasets.keys() & spec.eval_data:
        uri, *others = spec.eval_data
        if not others and expand([uri], "labels")[1:]:  # One is its own description.
            spec = with_box_labels(spec, uri, metadata)
        if all(each.type != "detection" for each in spec.quality.metrics):
            cause = "they need .txt files for its val, a model with upright boxes, and no other eval_data"
            warnings.append(
                Problem(code="labels_unused", message=f"the dataset's labels are not used: {cause}")
            )
    labels = {
        uri: expand([uri], "labels") if uri in datasets else sources.expand([uri])
        for uri in filter(None, (each.labels for each in spec.quality.metrics))
    }
    # They may lie among the shards.
    known = {file.sha256 or file.uri for files in labels.values() for file in files}
    kept = [[file for file in files if (file.sha256 or file.uri) not in known] or files for files in sets]
    return DataFiles(spec, kept, labels, warnings, has_dataset=bool(datasets.keys() & places))
