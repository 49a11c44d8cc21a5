"""Pictures, sound and text come out as transformers made them, in benchmarks/record_transformers.py."""

import io
import json

import numpy as np
import onnx_ir as ir
import pytest
import soundfile
from PIL import Image

from calibrant.spec.data import DataOptions, Preprocess
from calibrant_workers.graph.interface import input_specs
from calibrant_workers.graph.text_inputs import with_tokens
from calibrant_workers.raw.audio import AudioDecoder
from calibrant_workers.raw.processor_config import from_config
from calibrant_workers.raw.processors import DEFAULTS
from calibrant_workers.raw.text import TextEncoder
from calibrant_workers.shards.pictures import PictureDecoder
from calibrant_workers.signature import TensorSpec
from tests.support import recorded
from tests.support.models import normal, parse_model

PICTURES, CLIPS, TEXTS = map(recorded.recorded, ("pictures", "clips", "texts"))


def steps_of(case, **given):
    steps = from_config(json.dumps(case["config"]).encode(), "c.json", Preprocess(config="c.json", **given))
    return Preprocess.model_validate_json(steps.model_dump_json())  # As the plan hands it on.


def test_every_known_processor_is_recorded():
    assert {name.split()[0] for name in PICTURES} == DEFAULTS.keys()


@pytest.mark.parametrize("name", PICTURES)
def test_pictures(name):
    case, tensor = PICTURES[name], TensorSpec(name="x", dtype="float32", shape=[3, "H", "W"])
    decode = PictureDecoder([tensor], DataOptions(preprocess=steps_of(case)))
    for size, shape, spots in zip(recorded.PICTURE_SIZES, case["shapes"], case["spots"], strict=True):
        Image.fromarray(recorded.noise(*size, 3)).save(content := io.BytesIO(), "PNG")
        values = decode(content.getvalue()).read()
        assert list(values.shape) == shape
        np.testing.assert_allclose(recorded.spots(values), spots, atol=2e-4 if case["by_pillow"] else 0.02)


@pytest.mark.parametrize("name", CLIPS)
def test_clips(name):
    expected = CLIPS[name]["inputs"]
    types = {"input_values": "float32", "attention_mask": "int32"}
    inputs = [TensorSpec(name=each, dtype=types[each], shape=["N", "T"]) for each in expected]
    decode = AudioDecoder(inputs, steps_of(CLIPS[name], max_length=recorded.PADDED_CLIP))
    for row, length in enumerate(recorded.CLIP_LENGTHS):
        soundfile.write(content := io.BytesIO(), recorded.clip(length), 16000, "FLOAT", format="WAV")
        made = decode(content.getvalue())
        for key, values in expected.items():
            np.testing.assert_allclose(made[key], [values[row]], atol=2e-4)


@pytest.mark.parametrize("name", TEXTS)
def test_texts(tmp_path, name):
    case = TEXTS[name]
    model = parse_model(
        """g (int64[N,T] input_ids, int64[N,T] attention_mask, int64[N,T] token_type_ids,
            int64[N,T] position_ids) => (float[N,T,4] y) {
            e = Gather(words, input_ids)  p = Gather(places, position_ids)  y = Add(e, p) }""",
        words=normal(9, 4),
        places=normal(case["rows"], 4),
    )
    model = ir.from_proto(model)
    inputs = with_tokens(model, input_specs(model), tmp_path)
    encode = TextEncoder(json.dumps(case["tokenizer"]).encode(), "t.json", inputs, Preprocess())
    for kind, samples in (("texts", recorded.TEXTS), ("pairs", recorded.PAIRS)):
        made = encode(samples)
        assert {key: [each[key].tolist() for each in made] for key in made[0]} == case[kind]


@pytest.mark.parametrize("case", recorded.recorded("spectrograms").values(), ids=lambda case: case["name"])
def test_a_spectrogram_is_whispers(case):
    soundfile.write(clip := io.BytesIO(), recorded.clip(recorded.SPOKEN_CLIP), 16000, "FLOAT", format="WAV")
    tensor = TensorSpec(name="input_features", dtype="float32", shape=["N", *case["shape"]])
    made = AudioDecoder([tensor], steps_of(case))(clip.getvalue())["input_features"]
    assert list(made.shape) == [1, *case["shape"]]
    np.testing.assert_allclose(recorded.spots(made), case["values"], atol=1e-4)
