"""Optimization profiles, and trtexec's grammar for them."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from calibrant.errors import SpecError, printable
from calibrant.record import Options

_ENTRY = re.compile(r"""\s*(?:'([^']+)'|"([^"]+)"|([^,]+)):([^:,]*)(?:,\s*|$)""")
_BOUNDS = ("min", "opt", "max")


def _parse_dimensions(text: str) -> list[int]:
    text = text.strip().lower()
    if text == "scalar":
        return []
    if not re.fullmatch(r"[0-9]{1,10}(x[0-9]{1,10})*", text):
        raise ValueError(f'"{printable(text[:80])}" is not a shape such as 1x3x224x224, or "scalar"')
    return [int(size) for size in text.split("x")]


def _as_dimensions(value: Any) -> Any:
    return _parse_dimensions(str(value)) if isinstance(value, str | int) else value


# A shape input's profile holds values, among which -1 means what it does to Reshape.
Dimensions = Annotated[list[Annotated[int, Field(ge=-1, lt=2**31)]], BeforeValidator(_as_dimensions)]


class ShapeRange(Options):
    min: Dimensions
    opt: Dimensions
    max: Dimensions

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, value: Any) -> Any:
        """One shape stands for all three, and `opt` is `max` unless given."""
        if isinstance(value, str | list | tuple):
            return dict.fromkeys(_BOUNDS, value)
        if isinstance(value, dict) and value.keys() == {"opt"}:
            return dict.fromkeys(_BOUNDS, value["opt"])
        if isinstance(value, dict) and value.keys() == {"min", "max"}:
            return value | {"opt": value["max"]}
        return value

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        given = f"min {self.min}, opt {self.opt} and max {self.max}"
        if not len(self.min) == len(self.opt) == len(self.max):
            raise ValueError(f"{given} differ in their number of axes")
        for axis, (low, usual, high) in enumerate(zip(self.min, self.opt, self.max, strict=True)):
            if not low <= usual <= high:
                raise ValueError(f"{given} are not in rising order along axis {axis}")
        return self


Profile = dict[str, ShapeRange]


def parse_shapes(text: str) -> dict[str, list[int]]:
    """Read `name:1x3x224x224,other:1x8`. A name may hold colons, and commas if it is quoted."""
    shapes: dict[str, list[int]] = {}
    position = 0
    while position < len(text) or not shapes:
        entry = _ENTRY.match(text, position)
        if not entry:
            raise _invalid(f'"{text[position:][:80]}" is not of the form name:1x3x224x224,other:1x8')
        name = entry[1] or entry[2] or entry[3]
        if name in shapes:
            raise _invalid(f'"{name}" is given twice in "{text[:200]}"; repeat the flag for another profile')
        try:
            shapes[name] = _parse_dimensions(entry[4])
        except ValueError as error:
            raise _invalid(f'input "{name}": {error}') from None
        position = entry.end()
    return shapes


def profiles_from_flags(min: Sequence[str], opt: Sequence[str], max: Sequence[str]) -> list[Profile]:
    """Make a profile of the first of each repeated flag, another of the second, and so on."""
    given = {bound: texts for bound, texts in zip(_BOUNDS, (min, opt, max), strict=True) if texts}
    if len({len(texts) for texts in given.values()}) > 1:
        counts = ", ".join(f"{len(texts)} of --{bound}-shapes" for bound, texts in given.items())
        raise _invalid(f"there are {counts}; give each once for every profile")
    return [
        _profile(dict(zip(given, map(parse_shapes, texts), strict=True)))
        for texts in zip(*given.values(), strict=True)
    ]


def _profile(by_bound: dict[str, dict[str, list[int]]]) -> Profile:
    profile = {}
    for name in dict.fromkeys(name for shapes in by_bound.values() for name in shapes):
        bounds = {bound: shapes[name] for bound, shapes in by_bound.items() if name in shapes}
        try:
            profile[name] = ShapeRange.model_validate(bounds)
        except ValidationError as error:
            fault = error.errors()[0]
            if fault["type"] == "missing":
                raise _invalid(f'input "{name}" is missing from --{fault["loc"][0]}-shapes') from None
            raise _invalid(f'input "{name}": {fault["msg"].removeprefix("Value error, ")}') from None
    return profile


def _invalid(message: str) -> SpecError:
    return SpecError("invalid_profile", message)
