"""The inputs that a model takes beside a picture, which follow from where the picture lies."""

import re
from collections.abc import Mapping

import numpy as np

from calibrant_workers.arrays import Array
from calibrant_workers.shards.column import Placing
from calibrant_workers.signature import TensorSpec, picture_size

_WIDTH_FIRST = "orig_target_sizes"  # RT-DETR's and D-FINE's. The others have the height first.
_ORIGINAL = re.compile(rf"{_WIDTH_FIRST}|image_shape|orig(inal)?_(im_|image_)?(size|shape)s?")


def beside_picture(tensor: TensorSpec, placing: Placing) -> Array | None:
    """One sample of an input that is known by its name."""
    canvas, scale = np.array(placing.canvas), np.divide(placing.size, placing.original)
    if _ORIGINAL.fullmatch(tensor.name):  # With a letterbox's bars, since the model scales its boxes by it.
        values = np.rint(canvas / scale)[:: 1 if tensor.name == _WIDTH_FIRST else -1]
    elif tensor.name in ("im_shape", "scale_factor"):  # PaddleDetection's.
        values = (canvas if tensor.name == "im_shape" else scale)[::-1]
    elif tensor.name == "pixel_mask" and tensor.shape and len(tensor.shape) == 3:
        sides = zip(tensor.shape[1:], canvas[::-1], strict=True)
        values = np.ones([own if isinstance(own, int) else side for own, side in sides])
    else:
        return None
    return np.asarray(values if len(tensor.shape or ()) == 1 else values[np.newaxis], tensor.dtype)


def box_scales(inputs: Mapping[str, Array]) -> Array | None:
    """For each sample, what brings corners in the original picture's pixels to the input's."""
    for name, sizes in inputs.items():
        if _ORIGINAL.fullmatch(name) and (canvas := picture_size(inputs.values())):
            return np.tile(canvas / sizes.reshape(-1, 2)[:, :: 1 if name == _WIDTH_FIRST else -1], 2)
    return None
