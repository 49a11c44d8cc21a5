"""Reading a Hugging Face preprocessor_config.json as the `preprocess` block that it stands for."""

import json
from typing import Any

from pydantic import ValidationError

from calibrant.errors import CalibrantError
from calibrant.spec.data import Preprocess
from calibrant.spec.parsing import explain

_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic")  # By Pillow's numbers.
_WARPED_FROM = 384  # From this size on, ConvNeXt's processor does not crop.


def from_config(content: bytes, name: str, given: Preprocess) -> Preprocess:
    """What the spec itself gives comes first."""
    try:
        config = json.loads(content)
        steps = _for_audio(config) if "sampling_rate" in config else _for_pictures(config, given)
        return Preprocess.model_validate(steps | given.model_dump() | {"config": None})
    except ValidationError as error:
        cause = explain(error.errors(include_url=False), Preprocess)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)[:200]
    raise CalibrantError(
        "invalid_preprocess", f"{name} cannot be used: {cause}; write the preprocess block out"
    )


def _for_audio(config: dict[str, Any]) -> dict[str, Any]:
    if config.get("feature_size", 1) != 1:
        raise ValueError("it asks for spectrograms, which have to be saved as .npz")
    return {"sample_rate": config["sampling_rate"], "normalize": config.get("do_normalize", False)}


def _for_pictures(config: dict[str, Any], given: Preprocess) -> dict[str, Any]:
    if odd := [key for key in ("include_top", "rescale_offset") if config.get(key)]:
        raise ValueError(f"it has {odd[0]}, which changes the scaling")
    steps = {
        "interpolation": _FILTERS[config.get("resample", 2)],
        "scale": config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1,
        "channels": "bgr" if config.get("do_flip_channel_order") else None,
    }
    if config.get("do_normalize", "image_mean" in config):
        steps |= {"mean": config["image_mean"], "std": config["image_std"]}
    return steps | (_fitting(config, given) if config.get("do_resize", True) else {})


def _fitting(config: dict[str, Any], given: Preprocess) -> dict[str, Any]:
    size = config["size"]
    edge = size.get("shortest_edge") if isinstance(size, dict) else size
    if "crop_pct" in config and edge:
        crop = (
            {"resize": "crop", "shorter_side": int(edge / config["crop_pct"])} if edge < _WARPED_FROM else {}
        )
        return {"size": edge} | crop
    if config.get("do_center_crop") and edge:
        return {"size": _sides(config["crop_size"]), "resize": "crop", "shorter_side": edge}
    if config.get("do_center_crop") and _sides(config["crop_size"]) != _sides(size):
        raise ValueError("it stretches each picture and then crops it")
    if given.size:
        return {}
    if "max_size" in config or (isinstance(size, dict) and edge):
        raise ValueError("it gives each picture a size of its own, so it needs preprocess.size beside it")
    return {"size": _sides(size)}


def _sides(size: Any) -> tuple[int, int]:
    return (size["height"], size["width"]) if isinstance(size, dict) else (size, size)
