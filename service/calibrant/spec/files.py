"""Spec files, and the local paths in a spec."""

import glob
import os
from pathlib import Path
from typing import Any

from calibrant.errors import SpecError
from calibrant.spec import uris
from calibrant.spec.data import PREPROCESS_SOURCES
from calibrant.spec.documents import read_document
from calibrant.spec.job import JobSpec
from calibrant.spec.metrics import METRIC_SOURCES
from calibrant.spec.parsing import parse_spec
from calibrant.system.limits import MAX_SPEC_BYTES

_SOURCE_FIELDS = ("model", "model_files", "data", "eval_data", "calib")


def load_spec(path: str | os.PathLike[str]) -> JobSpec:
    """Read a YAML or JSON spec. Its relative paths start from its own folder."""
    return parse_spec(read_spec_file(Path(path)))


def read_spec_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_SPEC_BYTES + 1)
    except OSError as error:
        raise SpecError("invalid_spec", f"cannot read the spec {path}: {error.strerror}") from None
    if len(content) > MAX_SPEC_BYTES:
        raise SpecError(
            "too_large", f"the spec {path} is over {MAX_SPEC_BYTES >> 20} MiB; is it the right file?"
        )
    try:
        fields = read_document(content)
    except SpecError as error:
        raise SpecError(error.code, f"{path}: {error}") from None
    if not isinstance(fields, dict):
        raise SpecError(
            "invalid_spec", f"{path} holds no fields; a spec has lines such as `model: model.onnx`"
        )
    quality = fields.get("quality")
    metrics = quality.get("metrics") if isinstance(quality, dict) else None
    for metric in metrics if isinstance(metrics, list) else [metrics]:
        if isinstance(metric, dict):
            metric |= _anchored(metric, METRIC_SOURCES, path.parent)
    if isinstance(steps := fields.get("preprocess"), dict):
        steps |= _anchored(steps, PREPROCESS_SOURCES, path.parent)
    elif steps:
        fields["preprocess"] = {"config": _anchor(steps, path.parent)}
    names = ("class_names",) if isinstance(fields.get("class_names"), str) else ()
    return fields | _anchored(fields, (*_SOURCE_FIELDS, *names), path.parent)


def resolve_local_paths(spec: JobSpec) -> JobSpec:
    """Make local paths absolute, and refuse those that lead nowhere."""
    spec = spec.with_sources(_absolute)
    for path in spec.local_paths:
        if not _exists(path):
            what = "no file matches" if glob.has_magic(path.name) else "there is no file or folder at"
            raise SpecError("not_found", f"{what} {path}")
    if uris.is_local(spec.model) and Path(spec.model).is_dir():
        return spec.model_copy(update={"model": f"{Path(os.path.normpath(spec.model))}/"})
    if uris.is_local(spec.model) and not Path(spec.model).is_file():
        raise SpecError(
            "not_found", f"the model {spec.model} is not a file; name the .onnx file or its folder"
        )
    return spec


def _absolute(uri: str) -> str:
    uri = uri.removeprefix("file://")
    return str(Path(os.path.expanduser(uri)).absolute()) if uris.is_local(uri) else uri  # noqa: PTH111


def _exists(path: Path) -> bool:
    if os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        return True
    base = next(parent for parent in path.parents if os.path.isdir(parent))  # noqa: PTH112
    return any(glob.iglob(str(path.relative_to(base)), root_dir=base, recursive=True))  # noqa: PTH207


def _anchored(fields: dict[str, Any], names: tuple[str, ...], folder: Path) -> dict[str, Any]:
    return {name: _anchor(fields[name], folder) for name in names if name in fields}


def _anchor(value: Any, folder: Path) -> Any:
    if isinstance(value, list):
        return [_anchor(item, folder) for item in value]
    if isinstance(value, dict):
        return {key: _anchor(item, folder) for key, item in value.items()}
    if not isinstance(value, str | int) or not (text := str(value).strip()) or "\0" in text:
        return value
    if not uris.is_local(text) or text.startswith("~"):
        return _absolute(text)
    # A spec written on Windows has backslashes, and some people write paths from where they run.
    spellings = (text, text.replace("\\", "/"))
    candidates = [(base / spelling).absolute() for base in (folder, Path()) for spelling in spellings]
    return str(next(filter(_exists, candidates), candidates[0]))
