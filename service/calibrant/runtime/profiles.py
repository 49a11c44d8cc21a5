"""The shapes that an engine takes, and which of its optimization profiles suits a call."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from calibrant.runtime.arrays import Shape, mismatch


class Bounds(NamedTuple):
    """Of an input's shape or, for one that shapes are computed from, of its values."""

    min: Shape
    opt: Shape
    max: Shape

    def __str__(self) -> str:
        return f"{list(self.min)} to {list(self.max)}" if self.min != self.max else str(list(self.min))

    def takes(self, shape: Shape) -> bool:
        ends = zip(self.min, shape, self.max, strict=False)
        return len(shape) == len(self.min) and all(least <= size <= most for least, size, most in ends)

    def distance(self, shape: Shape) -> float:
        return sum(abs(a - b) / max(a, b, 1) for a, b in zip(shape, self.opt, strict=True))


def choose_profile(profiles: Mapping[int, Mapping[str, Bounds]], shapes: Mapping[str, Shape]) -> int:
    """Of those that take the shapes, the one that was tuned for the nearest."""
    distances = {
        index: sum(bounds.distance(shapes[name]) for name, bounds in profile.items())
        for index, profile in profiles.items()
        if all(bounds.takes(shapes[name]) for name, bounds in profile.items())
    }
    if not distances:
        given = _listed([f'"{name}" as {list(shape)}' for name, shape in shapes.items()])
        taken = (
            _listed([f'"{name}" as {ends}' for name, ends in each.items()]) for each in profiles.values()
        )
        raise mismatch(f"the engine was given {given}, but takes {'; or '.join(taken)}")
    return min(distances, key=distances.__getitem__)


def _listed(items: Sequence[str]) -> str:
    return " with ".join(items)
