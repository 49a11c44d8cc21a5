"""A model's inputs and outputs, and the shapes seen in data."""

from collections.abc import Iterable

from calibrant.record import Record


class TensorSpec(Record):
    name: str
    dtype: str  # A NumPy name, such as "float32".
    shape: list[int | str | None] | None  # A name or None marks a dynamic axis; None alone, an unknown rank.


class ShapeSpan(Record):
    """The least and greatest size seen along each axis."""

    min: list[int]
    max: list[int]


def join_spans(spans: Iterable[dict[str, ShapeSpan]]) -> dict[str, ShapeSpan]:
    joined: dict[str, ShapeSpan] = {}
    for by_input in spans:
        for name, span in by_input.items():
            seen = joined.get(name, span)
            joined[name] = ShapeSpan(
                min=list(map(min, seen.min, span.min)), max=list(map(max, seen.max, span.max))
            )
    return joined
