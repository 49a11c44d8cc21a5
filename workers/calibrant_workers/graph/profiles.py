"""Optimization profiles: checked against the model, and completed from the shapes in the data."""

import difflib
import math

from calibrant.errors import CalibrantError
from calibrant.spec.shapes import Profile, ShapeRange
from calibrant_workers.signature import ShapeSpan, TensorSpec, show_shape


def resolve_profiles(
    profiles: list[Profile], inputs: list[TensorSpec], spans: dict[str, ShapeSpan]
) -> list[Profile]:
    """Return profiles that each cover every dynamic input and shape input, or none for a static model.

    What a profile leaves out follows an axis of the same name in it, or else the data, or else a batch of 1.
    """
    check_profiles(profiles, inputs)
    needed = [tensor for tensor in inputs if tensor.is_dynamic or tensor.is_shape]
    if not needed:
        return []
    return [
        {
            tensor.name: profile.get(tensor.name)
            or _default(tensor, _named_axes(profile, inputs), spans.get(tensor.name))
            for tensor in needed
        }
        for profile in profiles or [{}]
    ]


def growth(profiles: list[Profile], spans: dict[str, ShapeSpan]) -> tuple[float, float]:
    """How many times smaller, and how many times larger, than any in the data a profile's sample may be."""

    def ratio(shape: list[int], other: list[int]) -> float:
        return math.prod(shape[1:]) / max(math.prod(other[1:]), 1)

    pairs = [(each, spans[name]) for profile in profiles for name, each in profile.items() if name in spans]
    return (
        max([1, *(ratio(seen.min, wanted.min) for wanted, seen in pairs)]),
        max([1, *(ratio(wanted.max, seen.max) for wanted, seen in pairs)]),
    )


def check_profiles(profiles: list[Profile], inputs: list[TensorSpec]) -> None:
    for number, profile in enumerate(profiles, 1):
        _check(profile, inputs, f"profile {number}")


def misnamed_axes(profiles: list[Profile], inputs: list[TensorSpec], spans: dict[str, ShapeSpan]) -> set[str]:
    """Return the names that one input gives to axes of different sizes, as in [any, 3, any, any]."""
    names = set()
    for tensor in inputs:
        known = [*(profile.get(tensor.name) for profile in profiles), spans.get(tensor.name)]
        for sizes in (
            end for bounds in known if bounds and not tensor.is_shape for end in (bounds.min, bounds.max)
        ):
            seen: dict[str, int] = {}
            for axis, size in zip(tensor.shape or (), sizes, strict=False):
                if isinstance(axis, str) and seen.setdefault(axis, size) != size:
                    names.add(axis)
    return names


def _check(profile: Profile, inputs: list[TensorSpec], place: str) -> None:
    by_name = {tensor.name: tensor for tensor in inputs}
    for name, bounds in profile.items():
        if (tensor := by_name.get(name)) is None:
            nearest = difflib.get_close_matches(name, by_name, n=8, cutoff=0)
            known = ", ".join(f'"{other}"' for other in nearest)
            raise _invalid(f'{place} names "{name}", which is not an input of the model; it has {known}')
        for bound, sizes in bounds.model_dump().items():
            lead = f'{place}: {bound} of input "{name}" is {sizes}'
            if tensor.is_shape:
                length = tensor.shape[0] if tensor.shape else 1
                if isinstance(length, int) and len(sizes) != length:
                    raise _invalid(
                        f"{lead}, but it is a shape input: give the range of its {length} value(s)"
                    )
            elif not tensor.accepts(sizes) or min(sizes, default=0) < 0:
                raise _invalid(f"{lead} but the model takes {show_shape(tensor.shape)}")
    axes = _named_axes(profile, inputs)
    for tensor in inputs:
        for axis, sizes in _named_axes(profile, [tensor]).items():
            if sizes != axes[axis]:
                raise _invalid(
                    f'{place}: axis "{axis}" has min, opt and max {list(sizes)} in input "{tensor.name}" but '
                    f"{list(axes[axis])} in another; the model gives them one name, so they must be equal"
                )


def _named_axes(profile: Profile, inputs: list[TensorSpec]) -> dict[str, tuple[int, int, int]]:
    axes: dict[str, tuple[int, int, int]] = {}
    for tensor in inputs:
        if (bounds := profile.get(tensor.name)) and tensor.shape and not tensor.is_shape:
            for axis, low, usual, high in zip(tensor.shape, bounds.min, bounds.opt, bounds.max, strict=True):
                if isinstance(axis, str):
                    axes.setdefault(axis, (low, usual, high))
    return axes


def _default(tensor: TensorSpec, axes: dict[str, tuple[int, int, int]], span: ShapeSpan | None) -> ShapeRange:
    if span and (tensor.is_shape or tensor.shape is None):
        return ShapeRange(min=span.min, opt=span.max, max=span.max)
    if tensor.is_shape or tensor.shape is None:
        raise _unknown(tensor)
    ranges = []
    for index, axis in enumerate(tensor.shape):
        if isinstance(axis, int):
            ranges.append((axis, axis, axis))
        elif axis in axes:
            ranges.append(axes[axis])
        elif span:
            ranges.append((span.min[index], (span.opt or span.max)[index], span.max[index]))
        elif index == 0:
            ranges.append((1, 1, 1))
        else:
            raise _unknown(tensor)
    low, usual, high = map(list, zip(*ranges, strict=True))
    return ShapeRange(min=low, opt=usual, max=high)


def _unknown(tensor: TensorSpec) -> CalibrantError:
    what = "is a shape input" if tensor.is_shape else f"has the dynamic shape {show_shape(tensor.shape)}"
    return CalibrantError(
        "missing_profile",
        f'input "{tensor.name}" {what}, and no data shows its range; '
        "give `profiles` with its min, opt and max shapes, or some data",
    )


def _invalid(message: str) -> CalibrantError:
    return CalibrantError("invalid_profile", message)
