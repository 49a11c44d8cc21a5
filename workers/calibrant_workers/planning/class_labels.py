"""What a job's data and model say of its classes: their names, and whether folders are its labels."""

from pathlib import Path, PurePosixPath

from calibrant.errors import CalibrantError, TransientError
from calibrant.sources.reader import Sources
from calibrant.spec import JobSpec
from calibrant.spec.data import FOLDER_LABELS, PICTURE_SUFFIXES
from calibrant.spec.metrics import Metric
from calibrant_workers.evaluation.labels.files import as_text, read_bytes, unreadable
from calibrant_workers.evaluation.labels.finding import LabelPlace
from calibrant_workers.evaluation.labels.folders import class_folders
from calibrant_workers.evaluation.metrics.class_names import ClassNames, in_json, in_metadata
from calibrant_workers.planning.data import Data
from calibrant_workers.planning.implied_metrics import LabelFacts
from calibrant_workers.planning.survey import Survey


def job_labels(
    survey: Survey, spec: JobSpec, sources: Sources, scratch: Path
) -> tuple[LabelFacts, LabelPlace]:
    data = survey.eval_data if spec.eval_data else survey.data
    given = spec.class_names or []
    classes = ClassNames(
        given=_read_names(sources, given, scratch) if isinstance(given, str) else given,
        own=in_metadata(survey.model.metadata_props),
    )
    if not (classes.given or classes.own) and data.shards:
        classes = classes.replace(own=_beside_model(sources, spec.model, scratch))
    place, folders = LabelPlace(spec=Metric(type="classification"), keys=[*spec.label_keys]), _folders(data)
    names = sorted({*folders.values()})
    if spec.label_key != FOLDER_LABELS or not folders:
        unused = names if len(names) > 1 and all(names) else []
        return LabelFacts(were_seen=data.has_labels, classes=classes, unused_folders=unused), place
    if loose := next((file for file in data.files if not folders[_folder(file.name)]), None):
        message = f"{loose.name} is in no class's folder; move it, or unset label_key"
        raise CalibrantError("label_mismatch", message)
    others = sorted(filter(None, {*_folders(survey.data).values()}))
    if len({*names, *others}) < 2:
        message = "label_key is folder, but the files are all in one; give each class a folder of its own"
        raise CalibrantError("label_mismatch", message)
    classes = classes.replace(folders=names, calibration_folders=others)
    return LabelFacts(were_seen=True, classes=classes), place.replace(folders=folders)


def _folder(name: str) -> str:
    return name.rpartition("/")[0]


def _folders(data: Data) -> dict[str, str]:
    is_loose = data.packed or all(
        PurePosixPath(each.name).suffix.lower() in PICTURE_SUFFIXES for each in data.shards
    )
    return class_folders(file.name for file in data.files) if is_loose and data.shards else {}


def _read_names(sources: Sources, uri: str, scratch: Path) -> list[str]:
    file = sources.pin(uri)
    text = as_text(read_bytes(sources, file, scratch), file)
    if not file.name.lower().endswith(".json"):
        return [line.strip() for line in text.strip().split("\n")]
    try:
        return in_json(text)
    except (ValueError, TypeError, RecursionError):
        raise unreadable(file, "it holds neither a list of names nor an id2label numbered from 0") from None


def _beside_model(sources: Sources, model: str, scratch: Path) -> list[str]:
    """A Hugging Face export leaves its config there."""
    try:
        return _read_names(sources, f"{_folder(model)}/config.json", scratch)
    except TransientError:
        raise
    except CalibrantError:
        return []
