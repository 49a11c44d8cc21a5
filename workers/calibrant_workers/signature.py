"""A model's inputs and outputs, and the shapes seen in data."""

from collections.abc import Iterable, Sequence

from calibrant.record import Record


class TensorSpec(Record):
    name: str
    dtype: str  # A NumPy name, such as "float32".
    shape: list[int | str | None] | None  # A name or None marks a dynamic axis; None alone, an unknown rank.
    is_shape: bool = False  # Its values decide shapes, so spans and profiles hold values instead of sizes.

    @property
    def is_dynamic(self) -> bool:
        return self.shape is None or not all(isinstance(size, int) for size in self.shape)

    def accepts(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            size == wanted for size, wanted in zip(shape, self.shape, strict=True) if isinstance(wanted, int)
        )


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


def show_shape(shape: Sequence[int | str | None] | None) -> str:
    if shape is None:
        return "any shape"
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
