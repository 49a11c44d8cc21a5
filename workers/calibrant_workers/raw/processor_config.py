"""Reading a Hugging Face preprocessor_config.json as the `preprocess` block that it stands for.

Every key is obeyed, known to leave the values alone, or refused by name.
"""

import json
import re
from collections.abc import Collection
from typing import Any

from pydantic import ValidationError

from calibrant.errors import CalibrantError
from calibrant.spec.data import Preprocess
from calibrant.spec.parsing import explain
from calibrant_workers.raw.processors import DEFAULTS, NEVER_CROP, OWN_KEYS, Config

Steps = dict[str, Any]

_TYPE_KEYS = ("image_processor_type", "feature_extractor_type")
_TYPE_ENDING = re.compile(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$")
_SOUND_TYPES = ("Wav2Vec2", "Encodec")
_SOUND_KEYS = {"sampling_rate", "do_normalize", "return_attention_mask"}
# Its filters, and the lengths in samples and frames, follow from the others.
_WHISPER_KEYS = {
    *("sampling_rate", "feature_size", "n_fft", "hop_length", "chunk_length", "return_attention_mask"),
    *("mel_filters", "n_samples", "nb_max_frames"),
}
_PICTURE_KEYS = {
    *("do_resize", "size", "default_to_square", "resample", "do_center_crop", "crop_size", "do_pad"),
    *("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std"),
}
# These are about labels, bookkeeping or how a batch is held. Pictures are always converted.
_IDLE_KEYS = {
    *(*_TYPE_KEYS, "processor_class", "transformers_version", "image_seq_length", "do_convert_rgb"),
    *("format", "do_convert_annotations", "do_reduce_labels", "reduce_labels", "pad_and_return_pixel_mask"),
    *("data_format", "input_data_format", "device", "disable_grouping", "return_tensors"),
}
_IDLE_VALUES = {"feature_size": 1, "padding_side": "right", "do_resize_and_center_crop": True}
_FILTERS = dict(enumerate(("nearest", "lanczos", "bilinear", "bicubic")))  # By Pillow's numbers.
_WARPED_FROM = 384  # From this size on, ConvNeXt's processor does not crop.
_LEVIT_MARGIN = 256 / 224
_YOLOS_PATCH = 16


def from_config(content: bytes, name: str, given: Preprocess) -> Preprocess:
    """What the spec itself gives comes first."""
    try:
        whole = json.loads(content)
        config = whole.get("image_processor") or whole.get("feature_extractor") or whole
        steps = _for_sound(config) if "sampling_rate" in config else _for_pictures(config, given)
        return Preprocess.model_validate(steps | given.model_dump() | {"config": None})
    except ValidationError as error:
        cause = explain(error.errors(include_url=False), Preprocess)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)[:300]
    raise CalibrantError(
        "invalid_preprocess",
        f"{name} cannot be used: {cause}; write the preprocess block out, or save the inputs as .npz",
    )


def _family(config: Config, known: Collection[str]) -> str:
    """Return "" for a file that names no processor."""
    key = next((each for each in _TYPE_KEYS if config.get(each)), None)
    family = _TYPE_ENDING.sub("", config[key]) if key else ""
    if key and family not in known:
        raise _unsupported(config, key, *_unknown(config, _PICTURE_KEYS | _SOUND_KEYS))
    return family


def _unknown(config: Config, known: Collection[str]) -> list[str]:
    return [
        key
        for key, value in config.items()
        if value and key not in {*known, *_IDLE_KEYS} and key[0] != "_" and value != _IDLE_VALUES.get(key)
    ]


def _unsupported(config: Config, *keys: str) -> ValueError:
    shown = ", ".join(f"{key}: {json.dumps(config[key])[:50]}" for key in keys)
    return ValueError(f"there is no support for {shown}")


def _for_spectrograms(config: Config) -> Steps:
    if unknown := _unknown(config, _WHISPER_KEYS):
        raise _unsupported(config, *unknown)
    sizes = {"bins": config.get("feature_size", 80)} | {
        k: config[k] for k in ("n_fft", "hop_length") if k in config
    }
    rate = config["sampling_rate"]
    return {"sample_rate": rate, "max_length": config.get("chunk_length", 30) * rate, "log_mel": sizes}


def _for_sound(config: Config) -> Steps:
    if config.get("feature_extractor_type") == "WhisperFeatureExtractor":
        return _for_spectrograms(config)
    if config.get("feature_size", 1) != 1:
        raise ValueError(
            f"its feature_size of {config['feature_size']} asks for spectrograms other than Whisper's"
        )
    family = _family(config, _SOUND_TYPES)
    if unknown := _unknown(config, _SOUND_KEYS):
        raise _unsupported(config, *unknown)
    normalizes = bool(config.get("do_normalize", family == "Wav2Vec2"))
    return {
        "sample_rate": config["sampling_rate"],
        "normalize": "before_padding" if normalizes and config.get("return_attention_mask") else normalizes,
    }


def _for_pictures(written: Config, given: Preprocess) -> Steps:
    family = _family(written, DEFAULTS)
    own = {key for key, families in OWN_KEYS.items() if family in (*families, "")}
    if unknown := _unknown(written, _PICTURE_KEYS | own):
        raise _unsupported(written, *unknown)
    is_torn = written.get("do_flip_channels") is False and "do_flip_channel_order" not in written
    if family == "MobileViT" and is_torn and not given.channels:
        raise ValueError("only old releases of transformers obey its do_flip_channels, so give channels too")
    config = DEFAULTS.get(family, {}) | written
    return _colours(config, family) | _fitting(config, family, given)


def _colours(config: Config, family: str) -> Steps:
    flips = config.get("do_flip_channel_order", config.get("do_flip_channels"))
    rescales = config.get("do_rescale", True)
    mean, std = [0.0], [1.0]
    if family != "MobileViT" and config.get("do_normalize", "image_mean" in config):
        mean, std = _by_channel(config["image_mean"]), _by_channel(config["image_std"])
    if rescales and config.get("rescale_offset"):
        mean = [each + 1 for each in mean]
    if config.get("include_top"):  # It divides by the deviation once more.
        again = _by_channel(config["image_std"])
        std = again if std == [1.0] else [each * each for each in again]
    order = -1 if flips else 1
    return {
        "channels": "bgr" if flips else None,
        "scale": config.get("rescale_factor", 1 / 255) if rescales else 1,
        "mean": mean[::order],
        "std": std[::order],
    }


def _by_channel(values: Any) -> list[float]:
    return values if isinstance(values, list) else [values]


def _fitting(config: Config, family: str, given: Preprocess) -> Steps:
    crops = config.get("do_center_crop") and family not in NEVER_CROP
    if not config.get("do_resize", True):
        if crops:
            raise _unsupported(config, "do_resize", "do_center_crop")
        _refuse_padding(config, {})
        return {}
    steps = _resizing(config, family)
    if crops:
        steps = _cropping(config, steps)
    _refuse_padding(config, steps)
    if "interpolation" not in given.given and config.get("resample") not in (None, *_FILTERS):
        raise _unsupported(config, "resample")
    smoothing = {"interpolation": _FILTERS.get(config.get("resample", 2), "bilinear")}
    return smoothing | _beside(steps, given)


def _resizing(config: Config, family: str) -> Steps:
    size = _size(config)
    share = config.get("crop_pct")
    if size.keys() == {"height", "width"}:
        height, width = size["height"], size["width"]
        if config.get("keep_aspect_ratio"):
            return {"resize": "keep", "size": (height, width), "multiple_of": _multiple(config)}
        if share and height == width:
            return {"resize": "keep", "shorter_side": int(height / share)}
        sides = (int(side / (share or 1)) for side in (height, width))
        return {"size": tuple(round(side / _multiple(config)) * _multiple(config) for side in sides)}
    if size.keys() - {"longest_edge"} != {"shortest_edge"}:
        raise _unsupported(config, "size")
    edge = size["shortest_edge"]
    if share and (family == "ConvNext" or not (family or config.get("do_center_crop"))):
        crop = {"resize": "crop", "shorter_side": int(edge / share), "rounding": "down"}
        return {"size": (edge, edge)} | (crop if edge < _WARPED_FROM else {})
    shorter = int(_LEVIT_MARGIN * edge) if family == "Levit" else int(edge / (share or 1))
    patches = {"multiple_of": _YOLOS_PATCH, "rounding": "down"} if family == "Yolos" else {}
    return {"resize": "keep", "shorter_side": shorter, "longer_side": size.get("longest_edge")} | patches


def _size(config: Config) -> dict[str, Any]:
    size = config["size"]
    if isinstance(size, dict):
        return {key: value for key, value in size.items() if value}
    has_edge = any(config.get(key) for key in ("crop_pct", "max_size", "do_center_crop"))
    if isinstance(size, int) and not config.get("default_to_square", not has_edge):
        return {"shortest_edge": size, "longest_edge": config.get("max_size")}
    return dict(zip(("height", "width"), _sides(size), strict=True))


def _multiple(config: Config) -> int:
    return config.get("ensure_multiple_of") or 1


def _cropping(config: Config, resized: Steps) -> Steps:
    size = _sides(config["crop_size"])
    steps = {"resize": "crop", "size": size, "rounding": "down"}
    if "resize" not in resized and resized["size"] == size:
        return resized
    if "resize" not in resized and all(a >= b for a, b in zip(resized["size"], size, strict=True)):
        return steps | {"stretch_to": resized["size"]}
    if resized.get("resize") == "crop" and resized["size"] == size:
        return resized
    if "size" in resized or resized.get("longer_side") or resized["shorter_side"] < max(size):
        raise _unsupported(config, "size", "crop_size")
    return steps | {"shorter_side": resized["shorter_side"]}


def _refuse_padding(config: Config, steps: Steps) -> None:
    """Padding to the largest of a batch is left to pass, since a picture alone gets none."""
    divisor = config.get("do_pad") and config.get("size_divisor")
    units = [steps.get("multiple_of", 1)] if "resize" in steps else steps.get("size", [1])
    if divisor and any(each % divisor for each in units):
        raise _unsupported(config, "do_pad", "size_divisor")


def _beside(steps: Steps, given: Preprocess) -> Steps:
    """Without those that the spec's own `resize` or `size` leaves no room for."""
    resize, size = steps.get("resize", "stretch"), steps.get("size")
    if "resize" in given.model_fields_set:
        if given.resize != resize:
            return {"size": size}
    elif given.size and resize == "keep":
        return {}
    if given.size and size and any(a > b for a, b in zip(given.size, size, strict=True)):
        return {name: value for name, value in steps.items() if name not in ("shorter_side", "stretch_to")}
    return {name: value for name, value in steps.items() if name != "stretch_to" or not given.shorter_side}


def _sides(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        return size["height"], size["width"]
    height, width = size if isinstance(size, list) else (size, size)
    return height, width
