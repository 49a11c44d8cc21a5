import json

import pytest

from calibrant.errors import CalibrantError
from calibrant.spec import JobSpec
from calibrant.spec.data import Preprocess
from calibrant_workers.raw.processor_config import from_config

HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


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
            {"size": 224, "resize": "crop", "shorter_side": 256, "interpolation": "bicubic"},
        ),
        (
            {
                "size": {"shortest_edge": 256},
                "do_center_crop": True,
                "crop_size": {"height": 224, "width": 200},
            },
            {},
            {"size": (224, 200), "resize": "crop", "shorter_side": 256},
        ),
        ({"size": 800, "max_size": 1333, "do_rescale": False}, {"size": 640}, {"size": 640, "scale": 1}),
        ({"sampling_rate": 16000, "do_normalize": True}, {}, {"sample_rate": 16000, "normalize": True}),
        ({"sampling_rate": 16000, "do_normalize": True}, {"normalize": False}, {"sample_rate": 16000}),
        (
            {"size": 224, "crop_pct": 0.875},
            {"size": 200},
            {"size": 200, "resize": "crop", "shorter_side": 256},
        ),
    ],
)
def test_a_config_stands_for_the_block(config, given, expected):
    assert read(config, **given) == Preprocess(**expected)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"sampling_rate": 16000, "feature_size": 80}, "spectrograms"),
        ({"size": {"shortest_edge": 800, "longest_edge": 1333}}, "preprocess.size"),
        ({"hidden_size": 768}, "'size'"),
        ([], "config.json"),
    ],
)
def test_one_that_cannot_is_refused(config, cause):
    with pytest.raises(CalibrantError, match=cause) as raised:
        read(config)
    assert raised.value.code == "invalid_preprocess"
