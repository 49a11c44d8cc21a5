"""Where a picture of some size comes to lie in the model's input."""

import math

from calibrant.spec.data import Preprocess
from calibrant_workers.shards.column import Placing
from calibrant_workers.shards.errors import MisfitError

Size = tuple[int, int]  # Here the width comes first.

_OWN_FIELDS = {
    "stretch": {"interpolation"},
    "crop": {"interpolation", "shorter_side", "stretch_to", "rounding"},
    "letterbox": {"interpolation", "fill", "anchor"},
    "keep": {"interpolation", "shorter_side", "longer_side", "multiple_of", "rounding"},
}


class Placer:
    def __init__(self, steps: Preprocess, own: Size | None) -> None:
        """`own` is the model's size, where it has one."""
        self._steps, self._own = steps, own
        self._size = (steps.size[1], steps.size[0]) if steps.size else own
        if cause := self._idle_field():
            raise MisfitError(f"preprocess has {cause}", "invalid_preprocess")

    def __call__(self, original: Size) -> Placing:
        steps, canvas = self._steps, self._size or original
        if steps.resize == "keep":
            canvas = self._in_proportion(original)
        if steps.resize in ("stretch", "keep"):
            return Placing(original, canvas, canvas)
        (wide, high), (width, height) = original, canvas
        if steps.resize == "letterbox":
            ratio = min(width / wide, height / high)
            size = max(round(wide * ratio), 1), max(round(high * ratio), 1)
            margins = (width - size[0]) // 2, (height - size[1]) // 2
            return Placing(original, canvas, size, margins if steps.anchor == "centre" else (0, 0))
        ratio = max(width / wide, height / high, (steps.shorter_side or 0) / min(original))
        size = (steps.stretch_to[1], steps.stretch_to[0]) if steps.stretch_to else _scaled(original, ratio)
        corner = -self._rounded((size[0] - width) / 2), -self._rounded((size[1] - height) / 2)
        return Placing(original, canvas, size, corner)

    def _in_proportion(self, original: Size) -> Size:
        steps, unit = self._steps, self._steps.multiple_of
        sides: tuple[float, float] = original
        if steps.shorter_side or steps.longer_side:
            sides = self._within_sides(original)
        elif self._size:
            ratios = self._size[1] / original[1], self._size[0] / original[0]
            ratio = min(ratios, key=lambda each: abs(1 - each))
            sides = original[0] * ratio, original[1] * ratio
        width, height = (max(self._rounded(side / unit), 1) * unit for side in sides)
        if self._own not in (None, (width, height)):
            raise MisfitError(
                f"the model takes one size, but a picture of {original[0]} x {original[1]} becomes {width} x "
                f"{height} under `resize: keep`, or a config's keep_aspect_ratio or shortest_edge; set "
                "preprocess.resize to stretch, crop or letterbox, as production does",
                "invalid_preprocess",
            )
        return width, height

    def _within_sides(self, original: Size) -> Size:
        shorter, longer = min(original), max(original)
        exact = min(
            self._steps.shorter_side or math.inf, (self._steps.longer_side or math.inf) * shorter / longer
        )
        if round(exact) == shorter:
            return original
        # With no allowance for rounding, since DETR's processor makes none.
        sides = max(round(exact), 1), int(exact * longer / shorter)
        return sides if original[0] < original[1] else (sides[1], sides[0])

    def _rounded(self, value: float) -> int:
        return math.floor(value) if self._steps.rounding == "down" else round(value)

    def _idle_field(self) -> str | None:
        steps, size = self._steps, self._size
        fitting = [name for name in steps.given if any(name in each for each in _OWN_FIELDS.values())]
        if foreign := [name for name in fitting if name not in _OWN_FIELDS[steps.resize]]:
            return f"{foreign[0]}, which does not go with `resize: {steps.resize}`; remove it"
        if steps.resize == "keep":
            has_both = steps.size and (steps.shorter_side or steps.longer_side)
            return "size beside shorter_side or longer_side; give one or the other" if has_both else None
        if size is None:
            named = [name for name in steps.given if name in ("resize", *fitting)]
            return f"{named[0]}, but the model has no size of its own; give size too" if named else None
        if steps.stretch_to and steps.shorter_side:
            return "both stretch_to and shorter_side; give one"
        if steps.stretch_to and (steps.stretch_to[1] < size[0] or steps.stretch_to[0] < size[1]):
            return f"a stretch_to too small to cut {size[0]} x {size[1]} from; raise it"
        if (steps.shorter_side or math.inf) < min(size):
            return f"a shorter_side too small to cut {size[0]} x {size[1]} from; raise it, or remove it"
        return None


def _scaled(size: Size, ratio: float) -> Size:
    """Rounded as torchvision's Resize does, which most classifiers were evaluated with."""
    return int(size[0] * ratio + 1e-6), int(size[1] * ratio + 1e-6)
