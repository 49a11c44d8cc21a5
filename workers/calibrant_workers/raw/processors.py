"""Hugging Face's picture processors, as far as their files leave things unsaid."""

from typing import Any

Config = dict[str, Any]

_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}


def _square(size: int, moments: Config, **others: Any) -> Config:
    return {"size": size, "resample": 3, "do_normalize": True, "default_to_square": True} | moments | others


def _by_edge(size: int, moments: Config, **others: Any) -> Config:
    return _square(size, moments, default_to_square=False, **others)


_CROPPED: Config = {"do_center_crop": True, "crop_size": 224}
_DETR = _by_edge(800, _IMAGENET, resample=2, max_size=1333)

# What each takes for a key that its file lacks. Any other processor may have steps that no key shows.
DEFAULTS: dict[str, Config] = {
    "Beit": _square(224, _HALVES, crop_size=224),
    "Bit": _by_edge(224, _CLIP, **_CROPPED),
    "Blip": _square(384, _CLIP),
    "ChineseCLIP": _by_edge(224, _CLIP, **_CROPPED),
    "CLIP": _by_edge(224, _CLIP, **_CROPPED),
    "ConditionalDetr": _DETR,
    "ConvNext": _by_edge(384, _HALVES, crop_pct=0.875),
    "DeformableDetr": _DETR,
    "DeiT": _square(256, _HALVES, **_CROPPED),
    "Detr": _DETR,
    "DINOv3ViT": _square(224, _IMAGENET, resample=2),
    "DPT": _square(384, _HALVES),
    "EfficientNet": _square(346, _HALVES, crop_size=289, include_top=True),
    "Levit": _by_edge(224, _IMAGENET, **_CROPPED),
    "MobileNetV1": _by_edge(256, _HALVES, resample=2, **_CROPPED),
    "MobileNetV2": _by_edge(256, _HALVES, resample=2, **_CROPPED),
    "MobileViT": _by_edge(224, {}, do_center_crop=True, crop_size=256, do_flip_channel_order=True),
    "OwlViT": _square(768, _CLIP, crop_size=768),
    "PoolFormer": _by_edge(224, _IMAGENET, crop_pct=0.9, **_CROPPED),
    "Pvt": _square(224, _IMAGENET),
    "RTDetr": _by_edge(640, _IMAGENET, resample=2, do_normalize=False)
    | {"size": {"height": 640, "width": 640}},
    "Segformer": _square(512, _IMAGENET, resample=2),
    "Siglip": _by_edge(224, _HALVES) | {"size": {"height": 224, "width": 224}},
    "ViT": _square(224, _HALVES, resample=2),
    "Yolos": _DETR,
}
NEVER_CROP = ("ConditionalDetr", "DeformableDetr", "Detr", "DPT", "RTDetr", "Segformer", "Yolos")
# Keys that only some processors read.
OWN_KEYS = {
    "crop_pct": ("ConvNext", "PoolFormer"),
    "do_flip_channel_order": ("MobileViT",),
    "do_flip_channels": ("MobileViT",),
    "ensure_multiple_of": ("DPT",),
    "include_top": ("EfficientNet",),
    "keep_aspect_ratio": ("DPT",),
    "max_size": ("ConditionalDetr", "DeformableDetr", "Detr", "Yolos"),
    "rescale_offset": ("EfficientNet",),
    "size_divisor": ("DPT",),
}
