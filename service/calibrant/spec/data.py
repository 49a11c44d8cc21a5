"""How shards are read and fed to the model."""

import codecs
import math
import os
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from calibrant.record import Options
from calibrant.spec.fields import AsList, Source, Text

LABEL_NAMES = ("label", "labels")
PICTURE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff"})
ARRAY_SUFFIXES = frozenset({".npz", ".npy", ".safetensors"})
SHARD_SUFFIXES = PICTURE_SUFFIXES | ARRAY_SUFFIXES | {".json", ".tar", ".tgz", ".gz", ".zip"}
NUMBER_SUFFIXES = frozenset({".csv", ".tsv"})
TEXT_SUFFIXES = NUMBER_SUFFIXES | {".txt", ".jsonl"}
AUDIO_SUFFIXES = frozenset({".wav", ".flac"})
PREPROCESS_SOURCES = ("tokenizer", "config")
PIXEL_SCALE = 1 / 255
FOLDER_LABELS = "folder"
RAW_ADVICE = "text needs preprocess.tokenizer, and sound preprocess.sample_rate"


def _as_pair(value: Any) -> Any:
    return [value, value] if isinstance(value, int) else value


def _as_config(value: Any) -> Any:
    return {"config": value} if isinstance(value, str | os.PathLike) else value


def _lower(value: Any) -> Any:
    return (
        value.lower().replace("gray", "grey").replace("center", "centre") if isinstance(value, str) else value
    )


def _check_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f'there is no encoding "{name[:40]}"; use one such as cp1252 or shift_jis') from None
    return codecs.lookup(name).name


Side = Annotated[int, Field(ge=1, le=16_384)]
Sides = Annotated[tuple[Side, Side] | None, BeforeValidator(_as_pair)]
Level = Annotated[int, Field(ge=0, le=255)]
PerChannel = Annotated[list[float], AsList, Field(min_length=1)]
Layout = Annotated[Literal["nchw", "nhwc"], BeforeValidator(_lower)]


class LogMel(Options):
    """Whisper's spectrogram."""

    bins: int = Field(80, ge=2, le=1024)
    n_fft: int = Field(400, ge=16, le=16_384)
    hop_length: int = Field(160, ge=16, le=16_384)


class Preprocess(Options):
    """How raw data becomes inputs. A picture is fitted to a size, then (pixel * scale - mean) / std."""

    config: Source | None = Field(
        None, description="A Hugging Face preprocessor_config.json, for what is not given here"
    )
    tokenizer: Source | None = Field(None, description="A Hugging Face tokenizer.json, for text")
    column: Annotated[list[Text], AsList] = Field(
        [], description="A table's column, two for pairs of texts, or any for numbers", max_length=4096
    )
    encoding: Annotated[str, AfterValidator(_check_encoding)] | None = Field(
        None, description="Of tables and label lists that are not Unicode, such as cp1252"
    )
    sample_rate: int | None = Field(None, description="What clips are resampled to", ge=1000, le=384_000)
    normalize: bool | Literal["before_padding"] = Field(
        False, description="Give each clip a mean of 0 and a deviation of 1"
    )
    log_mel: LogMel | None = Field(None, description="Give a spectrogram of each clip")
    max_length: int | None = Field(None, description="In tokens, or in a clip's samples", ge=1, le=1 << 24)
    padding: Literal["max_length", "longest"] = Field(
        "max_length", description="What shorter ones are padded to"
    )
    first_position: int | None = Field(
        None, description="Of a text's first token; by default the model's", ge=0, le=64
    )
    size: Sides = Field(None, description="Height and width; by default the model's own")
    resize: Literal["stretch", "crop", "letterbox", "keep"] = "stretch"
    shorter_side: Side | None = Field(None, description="With `crop` or `keep`: what that side is resized to")
    longer_side: Side | None = Field(None, description="With `keep`: the most that this side becomes")
    stretch_to: Sides = Field(None, description="With `crop`: the height and width to cut from")
    multiple_of: Side = Field(1, description="With `keep`: what each side is rounded to a multiple of")
    rounding: Literal["nearest", "down"] = Field(
        "nearest", description="Of a crop's margins, and to `multiple_of`"
    )
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    antialias: bool = Field(True, description="As Pillow shrinks a picture; OpenCV does without")
    anchor: Annotated[Literal["centre", "top_left"], BeforeValidator(_lower)] = Field(
        "centre", description="Where a letterbox puts the picture"
    )
    fill: Level = Field(114, description="The grey level of a letterbox's bars")
    background: Level = Field(255, description="The grey level behind transparent pixels")
    channels: Annotated[Literal["rgb", "bgr", "grey"] | None, BeforeValidator(_lower)] = Field(
        None, description="By default grey for a model with one channel, otherwise rgb"
    )
    layout: Layout | None = Field(None, description="By default read from the model's input")
    scale: float = Field(PIXEL_SCALE, gt=0, description="The default brings the full range to 1")
    mean: PerChannel = [0.0]
    std: PerChannel = [1.0]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if min(self.std) <= 0:
            raise ValueError("std must be above 0")
        if self.tokenizer and (self.sample_rate or self.config):
            raise ValueError("a tokenizer is for text, and does not go with sample_rate or config")
        if len(self.column) > 2 and self.tokenizer:
            raise ValueError("a tokenizer takes one column, or two for pairs of texts")
        if not self.antialias and self.interpolation != "bilinear":
            raise ValueError("`antialias: false` only goes with bilinear interpolation")
        if self.shorter_side and self.resize not in ("crop", "keep") and not self.config:
            raise ValueError("shorter_side only goes with `resize: crop` or `resize: keep`")
        is_for_pixels = not (self.sample_rate or self.config)  # A config's block is checked once it is read.
        if is_for_pixels and self.scale == PIXEL_SCALE and max(*self.mean, *self.std) > 2:
            raise ValueError("mean and std look meant for 0..255; add `scale: 1`, or divide them by 255")
        return self

    @model_serializer(mode="wrap")
    def _as_written(self, usual: SerializerFunctionWrapHandler) -> Any:
        """Beside a config, a field that is given overrides it even with the default value."""
        given = [name for name in type(self).model_fields if name in self.model_fields_set]
        return {name: getattr(self, name) for name in given} if self.config else usual(self)

    @property
    def given(self) -> list[str]:
        """The fields that ask for something. A stored spec repeats the defaults, unless it has a config."""
        return [
            name
            for name, field in type(self).model_fields.items()
            if getattr(self, name) != field.default
            or (self.config and name in self.model_fields_set and getattr(self, name) not in (None, []))
        ]

    @property
    def own_scale(self) -> float | None:
        """None for the default, however it is rounded. That brings the full range of any samples to 1."""
        return None if math.isclose(self.scale, PIXEL_SCALE, rel_tol=1e-3) else self.scale

    @property
    def sources(self) -> dict[str, str]:
        return {field: uri for field in PREPROCESS_SOURCES if (uri := getattr(self, field))}


class CompactInput(Options):
    """A float input that the engine takes as bytes, and turns into byte * scale + offset."""

    dtype: Literal["uint8", "int8"]
    scale: PerChannel = [1.0]
    offset: PerChannel = [0.0]
    axis: int | None = Field(None, description="The channel axis, if the number of scales does not show it")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if 0 in self.scale:
            raise ValueError("scale must not be 0")
        if len({len(self.scale), len(self.offset)} - {1}) > 1:
            raise ValueError("scale and offset must each have one value, or one for every channel")
        return self


class DataOptions(Options):
    """Mixed into the job spec, so these are top-level fields."""

    batch_size: int | None = Field(None, ge=1, le=65_536)
    label_key: str | None = Field(None, description="The array in each shard that holds labels")
    max_bad_share: float = Field(0.2, ge=0, le=1, description="Past this share of bad data the job fails")
    keep_outlier_shards: bool = False
    preprocess: Annotated[Preprocess | None, BeforeValidator(_as_config)] = Field(
        None, description="How pictures, text or sound become the model's inputs"
    )
    inputs: dict[str, CompactInput] = Field({}, description="Float inputs that the engine takes as bytes")

    def reading_with(self, preprocess: Preprocess | None) -> Self:
        return self.model_copy(update={"preprocess": preprocess or self.preprocess})

    @property
    def raw_suffixes(self) -> frozenset[str]:
        """Of the files besides shards that may hold its data."""
        steps = self.preprocess or Preprocess()
        is_sound = steps.sample_rate or steps.config
        own = TEXT_SUFFIXES if steps.tokenizer else AUDIO_SUFFIXES if is_sound else NUMBER_SUFFIXES
        return frozenset({".parquet", *own})

    @property
    def label_keys(self) -> tuple[str, ...]:
        """The arrays that may hold the job's own labels."""
        return (self.label_key,) if self.label_key else LABEL_NAMES

    @property
    def metric_label_keys(self) -> list[str]:
        """The arrays in which task metrics look for labels, which need not be class numbers."""
        return []
