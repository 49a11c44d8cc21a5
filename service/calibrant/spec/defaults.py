"""Filling in what a stored spec leaves out. It is not validated, since a newer release may have stored it."""

from typing import Any, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from calibrant.spec.job import JobSpec
from calibrant.spec.parsing import models_in


def with_defaults(stored: Any, annotation: Any = JobSpec) -> Any:
    model: type[BaseModel] | None = next(models_in(annotation), None)
    if model is None or not isinstance(stored, dict | list):
        return stored
    if isinstance(stored, list):
        return [with_defaults(item, get_args(annotation)[0]) for item in stored]
    if get_origin(annotation) is dict:
        return {name: with_defaults(item, model) for name, item in stored.items()}
    return stored | {
        name: with_defaults(stored[name], field.annotation)
        if name in stored
        else to_jsonable_python(field.default)
        for name, field in model.model_fields.items()
        if name in stored or not field.is_required()
    }
