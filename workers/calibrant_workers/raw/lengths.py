"""The length of a text or a clip, as the model and the spec fix it."""

from calibrant.errors import CalibrantError
from calibrant.spec.data import Preprocess
from calibrant_workers.signature import TensorSpec


def fixed_length(tensor: TensorSpec, steps: Preprocess, axis: int = -1) -> int | None:
    """What every sample is padded to, if anything."""
    own = tensor.shape[axis] if tensor.shape else None
    if not isinstance(own, int):
        return steps.max_length if steps.padding == "max_length" else None
    if steps.max_length not in (None, own):
        raise CalibrantError(
            "invalid_preprocess",
            f'max_length is {steps.max_length}, but input "{tensor.name}" has the length {own}; leave it out',
        )
    if steps.padding == "longest":
        raise CalibrantError(
            "invalid_preprocess",
            f'padding is longest, but input "{tensor.name}" has the length {own}; leave it out',
        )
    return own
