import json

import pytest

from calibrant.errors import CalibrantError
from calibrant.spec import JobSpec
from calibrant.spec.data import Preprocess
from calibrant_workers.raw.processor_config import from_config

HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
CROP = {"resize": "crop", "shorter_side": 256, "rounding": "down"}
MOBILEVIT = {"size": 288, "crop_size": 256, "do_center_crop": True}


def read(config, **given):
    spec = JobSpec(model="m.onnx", preprocess={"config": "config.json", **given})
    stored = JobSpec.model_validate_json(spec.model_dump_json(exclude_defaults=True))
    return from_config(json.dumps(config).encode(), "config.json", stored.preprocess)


@pytest.mark.parametrize(
    ("config", "given", "expected"),
    [
        ({"size": 224, **HALVES}, {}, {"size": 224, "mean": [0.5] * 3, "std": [0.5] * 3}),
        (
            {"size": 224, "crop_pct": 0.875, "resample": 3},
            {},
            {"size": 224, "interpolation": "bicubic", **CROP},
        ),
        (
            {
                "size": {"shortest_edge": 256},
                "do_center_crop": True,
                "crop_size": {"height": 224, "width": 200},
            },
            {},
            {"size": (224, 200), **CROP},
        ),
        ({"size": 800, "max_size": 1333, "do_rescale": False}, {"size": 640}, {"size": 640, "scale": 1}),
        ({"sampling_rate": 16000, "do_normalize": True}, {}, {"sample_rate": 16000, "normalize": True}),
        ({"sampling_rate": 16000, "do_normalize": True}, {"normalize": False}, {"sample_rate": 16000}),
        (
            {"size": 224, "crop_pct": 0.875},
            {"size": 200},
            {"size": 200, **CROP},
        ),
        ({"size": 224, "crop_pct": 0.875}, {"size": 384}, {"size": 384, **CROP, "shorter_side": None}),
        ({"size": 224, "crop_pct": 0.875}, {"resize": "letterbox"}, {"size": 224, "resize": "letterbox"}),
        ({"image_processor": {"size": 224}, "processor_class": "Other"}, {}, {"size": 224}),
        (
            MOBILEVIT | {"do_flip_channels": True},
            {},
            {"size": 256, **CROP, "shorter_side": 288, "channels": "bgr"},
        ),
    ],
)
def test_a_config_stands_for_the_block(config, given, expected):
    assert read(config, **given) == Preprocess(**expected)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"sampling_rate": 16000, "feature_size": 80}, "spectrograms"),
        ({"sampling_rate": 16000, "padding_side": "left"}, "padding_side"),
        ({"sampling_rate": 16000, "padding_value": -1}, "padding_value"),
        ({"sampling_rate": 16000, "feature_extractor_type": "ASTFeatureExtractor"}, "ASTFeatureExtractor"),
        ({"size": 960, "image_processor_type": "Owlv2ImageProcessor"}, "Owlv2ImageProcessor"),
        ({"size": 224, "do_thumbnail": True}, "do_thumbnail"),
        ({"size": 224, "do_pad": True, "pad_size": {"height": 256, "width": 256}}, "pad_size"),
        ({"size": 30, "do_pad": True, "size_divisor": 8}, "size_divisor"),
        ({"size": 224, "resample": 4}, "resample"),
        ({"size": {"longest_edge": 1024}}, "longest_edge"),
        ({"size": 224, "do_center_crop": True, "crop_size": 256}, "crop_size"),
        ({"do_resize": False, "do_center_crop": True, "crop_size": 224}, "do_center_crop"),
        (
            MOBILEVIT | {"feature_extractor_type": "MobileViTFeatureExtractor", "do_flip_channels": False},
            "do_flip_channels",
        ),
        ({"hidden_size": 768}, "hidden_size"),
        ({}, "'size'"),
        ([], "config.json"),
    ],
)
def test_one_that_cannot_is_refused(config, cause):
    with pytest.raises(CalibrantError, match=cause) as raised:
        read(config)
    assert raised.value.code == "invalid_preprocess"
