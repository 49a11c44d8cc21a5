"""From plain fields to a JobSpec, with faults explained in one line."""

import difflib
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from calibrant.errors import SpecError
from calibrant.spec.job import JobSpec
from calibrant.system.limits import MAX_NESTING, MAX_SPEC_VALUES

_MOST_SHOWN = 5
_NEAR = 0.8


def parse_spec(fields: Any) -> JobSpec:
    if not isinstance(fields, Mapping):
        raise SpecError("invalid_spec", "a spec is a mapping of fields, such as `model: model.onnx`")
    check_structure(fields)
    try:
        return JobSpec.model_validate(dict(fields))
    except ValidationError as error:
        raise SpecError("invalid_spec", explain(error.errors(include_url=False), JobSpec)) from None


def check_structure(document: Any) -> None:
    """Refuse what is too deep or, as YAML aliases allow, too large once it is written out."""
    level, values = [document], 0
    for _ in range(MAX_NESTING):
        below: list[Any] = []
        for value in level:
            if isinstance(value, str) and not value.isascii():
                _check_text(value)
            elif isinstance(value, Mapping | list | tuple):
                values += len(value)
                if values > MAX_SPEC_VALUES:
                    raise SpecError("too_large", f"the spec holds more than {MAX_SPEC_VALUES:,} values")
                below += [*value, *value.values()] if isinstance(value, Mapping) else value
        if not (level := below):
            return
    raise too_deep()


def too_deep() -> SpecError:
    return SpecError("too_deep", f"the spec is nested more than {MAX_NESTING} levels deep")


def _check_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise SpecError("invalid_spec", f"{text[:100]!a} is not valid Unicode text") from None


def explain(errors: Sequence[Mapping[str, Any]], model: type[BaseModel] | None = None) -> str:
    # A misspelt field is also the reason why the right one is missing, so it comes first.
    ordered = sorted(errors, key=lambda error: error["type"] != "extra_forbidden")
    lines = list(dict.fromkeys(_explain(error, model) for error in ordered[:_MOST_SHOWN]))
    more = [f"and {len(errors) - _MOST_SHOWN} more"] if len(errors) > _MOST_SHOWN else []
    return "; ".join(lines + more)


def nearest(word: str, choices: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word[:100].lower(), list(choices), n=1, cutoff=0)), None)


def _explain(error: Mapping[str, Any], model: type[BaseModel] | None) -> str:
    location = [part for part in error["loc"] if part != "[key]"]
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:100]}" for part in location).lstrip(
        "."
    )
    if error["type"] == "extra_forbidden":
        suggestion = model and _suggest_field(model, location)
        return f'unknown field "{field}"' + (f'; did you mean "{suggestion}"?' if suggestion else "")
    if error["type"] == "missing":
        return f"{field} is required"
    message = error["msg"].removeprefix("Value error, ").removeprefix("Input ")[:500]
    value = error.get("input")
    if error["type"] != "value_error" and isinstance(value, str | int | float):
        message += f", not {repr(value)[:100]}"
    return f"{field}: {message[0].lower()}{message[1:]}" if field else message


def _suggest_field(model: type[BaseModel], location: list[str | int]) -> str | None:
    owner = model
    for part in location[:-1]:
        if isinstance(part, str) and part in owner.model_fields:
            owner = next(models_in(owner.model_fields[part].annotation), owner)
    word = str(location[-1])
    # It may also be at the wrong level, as min_sqnr_db is outside quality.
    nested = {
        inner: f"{name}.{inner}"
        for name, field in reversed(owner.model_fields.items())
        for each in models_in(field.annotation)
        for inner in each.model_fields
    }
    paths = nested | {name: name for name in owner.model_fields}
    is_near = difflib.get_close_matches(word[:100].lower(), paths, n=1, cutoff=_NEAR)
    return paths[is_near[0]] if is_near else nearest(word, owner.model_fields)


def models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from models_in(argument)
