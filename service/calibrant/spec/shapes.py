"""Optimization profiles."""

from pydantic import NonNegativeInt

from calibrant.record import Options


class ShapeRange(Options):
    min: list[NonNegativeInt]
    opt: list[NonNegativeInt]
    max: list[NonNegativeInt]


Profile = dict[str, ShapeRange]
