"""Turning a picture's file into one sample, as the spec's `preprocess` says."""

import io
import warnings
from dataclasses import replace

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from calibrant.spec.data import DataOptions, Preprocess
from calibrant_workers.arrays import Array
from calibrant_workers.shards.column import Column, Placing
from calibrant_workers.shards.errors import DamageError, MisfitError, parsing
from calibrant_workers.shards.limits import MAX_PICTURE_PIXELS
from calibrant_workers.shards.placing import Placer
from calibrant_workers.signature import TensorSpec, show_shape

# Pillow knows many more, some of which start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF")
_DEEP_GREY = "I;16"
_WIDE_GREY = ("F", "I")  # Only a TIFF has these, and no level of theirs is white.
_BITS_PER_SAMPLE = 258  # A TIFF tag.
_DEEP_LEVEL = 257  # So many levels of 16 bits make one of 8.


class PictureDecoder:
    def __init__(self, inputs: list[TensorSpec], spec: DataOptions) -> None:
        tensor = max(inputs, key=lambda tensor: len(tensor.shape or ()))
        self._steps = steps = spec.preprocess or Preprocess()
        self._lead = f'input "{tensor.name}" is {tensor.dtype} {show_shape(tensor.shape)}'
        if tensor.shape is None or len(tensor.shape) not in (3, 4):
            raise MisfitError(f"{self._lead}, which is no picture")
        takes_bytes = tensor.dtype in ("uint8", "int8")
        normalises = (steps.mean, steps.std) != ([0], [1]) or steps.own_scale not in (None, 1)
        if not takes_bytes and spec.preprocess is None:
            raise MisfitError(
                f"{self._lead}, and it is ambiguous how a picture becomes that; declare `preprocess` in the "
                "spec, such as {resize: crop, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}"
            )
        if takes_bytes and normalises and tensor.name not in spec.inputs:
            raise MisfitError(f"{self._lead}, so it takes pixels as they are; remove mean, std and scale")
        self._byte_type = tensor.dtype if takes_bytes and not normalises else None
        self._keeps_values = steps.own_scale is not None and not self._byte_type
        self._is_batched = len(tensor.shape) == 4
        sample = tensor.shape[-3:]
        self._channels_first = self._is_channels_first(sample)
        channels, height, width = sample if self._channels_first else (sample[2], *sample[:2])
        self._order = steps.channels or ("grey" if channels == 1 else "rgb")
        count = 1 if self._order == "grey" else 3
        if isinstance(channels, int) and channels != count:
            raise MisfitError(f"{self._lead}, but {self._order} pictures have {count} channel(s)")
        if {len(steps.mean), len(steps.std)} - {1, count}:
            raise MisfitError(f"{self._lead}, so mean and std need one value, or {count}")
        self._place = Placer(
            steps, (width, height) if isinstance(height, int) and isinstance(width, int) else None
        )

    def __call__(self, content: bytes) -> Column:
        picture = open_picture(content)
        has_16_bits, picture = _has_16_bits(picture, content), self._flatten(picture)
        is_deep = picture.mode in (_DEEP_GREY, "F")
        if self._keeps_values and has_16_bits and not is_deep:
            raise MisfitError(
                "a picture has 16-bit colour or alpha, of which only 8 bits can be read, so `scale` cannot "
                "apply to its values; save it as grey or with 8 bits, or save the inputs as .npz"
            )
        placing = self._place(picture.size)
        _check_pixels(*placing.size)
        level = _DEEP_LEVEL if is_deep and not self._keeps_values else 1
        fill = (self._steps.fill * level,) * len(picture.getbands())
        resample = Image.Resampling[self._steps.interpolation.upper()]
        pixels = np.atleast_3d(
            np.asarray(put_in_place(self._shrunk(picture, placing), placing, resample, fill))
        )
        if is_deep:
            pixels = (pixels / np.float32(level)).repeat(1 if self._order == "grey" else 3, 2)
        values = self._normalise(pixels[..., ::-1] if self._order == "bgr" else pixels)
        values = values.transpose(2, 0, 1) if self._channels_first else values
        return replace(Column.of(values[np.newaxis] if self._is_batched else values), placing=placing)

    def _is_channels_first(self, sample: list[int | str | None]) -> bool:
        if self._steps.layout:
            return self._steps.layout == "nchw"
        first, last = sample[0] in (1, 3), sample[2] in (1, 3)
        if first == last:
            raise MisfitError(
                f"{self._lead}, which does not show where 1 or 3 channels go; set preprocess.layout"
            )
        return first

    def _flatten(self, picture: Image.Image) -> Image.Image:
        if picture.mode.startswith(_DEEP_GREY):  # Converting it would clip its values.
            return Image.fromarray(np.asarray(picture).astype("<u2"))
        if picture.mode in _WIDE_GREY:
            if not self._keeps_values:
                raise MisfitError(
                    "a picture holds floats or signed integers; give the `scale` that they need"
                )
            return picture.convert("F")
        if picture.has_transparency_data:
            background = Image.new("RGBA", picture.size, (*[self._steps.background] * 3, 255))
            with parsing():  # Only now does Pillow look at what the file calls transparent.
                picture = picture.convert("RGBA")
            picture = Image.alpha_composite(background, picture)
        return picture.convert("L" if self._order == "grey" else "RGB")

    def _shrunk(self, picture: Image.Image, placing: Placing) -> Image.Image:
        """Without antialiasing, each pixel comes from its four neighbours alone, as with OpenCV."""
        if self._steps.antialias or picture.size == placing.size:
            return picture
        is_deep, whole = picture.mode == _DEEP_GREY, (0, 0, *picture.size)
        source = picture.convert("F") if is_deep else picture  # Pillow interpolates no 16 bits here.
        return source.transform(placing.size, Image.Transform.EXTENT, whole, Image.Resampling.BILINEAR)

    def _normalise(self, pixels: Array) -> Array:
        if self._byte_type:
            levels = pixels.round().astype(np.int16) - 128 * (self._byte_type == "int8")
            return np.asarray(levels, self._byte_type)
        mean, std = np.array(self._steps.mean, np.float32), np.array(self._steps.std, np.float32)
        return np.asarray((pixels / np.float32(1 / self._steps.scale) - mean) / std, np.float32)


def put_in_place(
    picture: Image.Image, placing: Placing, resample: Image.Resampling, fill: int | tuple[int, ...]
) -> Image.Image:
    canvas = Image.new(picture.mode, placing.canvas, fill)
    canvas.paste(picture.resize(placing.size, resample), placing.corner)
    return canvas


def open_picture(content: bytes) -> Image.Image:
    with warnings.catch_warnings(action="ignore"):  # Of odd metadata, and of a size refused below.
        with parsing():
            try:
                picture = Image.open(io.BytesIO(content), formats=_FORMATS)
            except UnidentifiedImageError:
                raise DamageError("it is not a JPEG, PNG, BMP, WebP or TIFF picture") from None
            except Image.DecompressionBombError:
                raise DamageError(f"it is over the limit of {MAX_PICTURE_PIXELS:,} pixels") from None
        _check_pixels(*picture.size)
        with parsing():
            if picture.format == "TIFF" and getattr(picture, "is_animated", False):
                raise DamageError("it has several pages; save each as a picture")
            ImageOps.exif_transpose(picture, in_place=True)
            picture.load()
            return picture


def _has_16_bits(picture: Image.Image, content: bytes) -> bool:
    """By its header. Pillow drops the lower byte of all but grey ones, and does not say so."""
    bits = getattr(picture, "tag_v2", {}).get(_BITS_PER_SAMPLE, ())
    return 16 in bits or (picture.format == "PNG" and content[24] == 16)


def _check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PICTURE_PIXELS:
        raise DamageError(f"at {width} x {height} it is over the limit of {MAX_PICTURE_PIXELS:,} pixels")
