"""Mask pictures, named as the pictures that they label, with a class number in each pixel."""

from collections.abc import Callable

import numpy as np
from PIL import Image

from calibrant.sources.reader import SourceFile
from calibrant_workers.arrays import Array
from calibrant_workers.evaluation.labels.files import ByName, unreadable
from calibrant_workers.evaluation.metrics.base import LabelError
from calibrant_workers.shards.batch import Origin
from calibrant_workers.shards.errors import DamageError
from calibrant_workers.shards.pictures import open_picture, put_in_place


class MaskPictures:
    def __init__(self, files: list[SourceFile], read: Callable[[SourceFile], bytes]) -> None:
        self.by_name, self._read = ByName(((file.name, file) for file in files), "the folder of masks"), read

    def find(self, shard: SourceFile, origin: Origin) -> Array:
        """What lies outside the picture, such as a letterbox's bars, is -1."""
        file = self.by_name.find(origin.name)
        content = self._read(file)
        try:
            pixels = np.atleast_3d(np.asarray(open_picture(content))).astype(np.int32)
        except DamageError as error:
            raise unreadable(file, str(error)) from None
        if pixels.shape[2] > 2 and np.ptp(pixels[..., :3], axis=2).any():
            raise unreadable(file, "it is in colour; save class numbers, as a palette or grey PNG")
        if (placing := origin.placing) is None:
            return pixels[..., 0]
        mask = Image.fromarray(pixels[..., 0])
        if mask.size != placing.original:
            width, height = placing.original
            raise LabelError(f"its mask is {mask.width} x {mask.height}, but it is {width} x {height}")
        return np.asarray(put_in_place(mask, placing, Image.Resampling.NEAREST, -1))
