"""Record what transformers makes of some pictures, clips and texts, for the tests to compare with.

Run `python -m benchmarks.record_transformers` with the packages of exporter.txt. It downloads nothing.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

from tests.support import recorded


def sides(height, width=None):
    return {"height": height, "width": width or height}


def edges(shortest, longest=None):
    return {"shortest_edge": shortest} | ({"longest_edge": longest} if longest else {})


MOMENTS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
# Each is recorded with no key but its name, and then with these.
PROCESSORS = {
    "Beit": [{"size": 32, "do_center_crop": True, "crop_size": 25, "reduce_labels": True}],
    "Bit": [{"size": edges(32), "crop_size": sides(27, 24), **MOMENTS}],
    "Blip": [],
    "ChineseCLIP": [],
    "CLIP": [
        {"size": 24, "crop_size": 24},
        {"size": 24, "do_center_crop": False},
        {"size": [24, 30], "crop_size": 21},
    ],
    "ConditionalDetr": [],
    "ConvNext": [{"size": 28, "crop_pct": 0.875, **MOMENTS}, {"size": edges(27)}],
    "DeformableDetr": [],
    "DeiT": [{"size": 32, "crop_size": 27}, {"size": 24, "do_center_crop": False}],
    "Detr": [
        {"size": 32, "max_size": 55},
        {"size": edges(30, 90)},
        {"size": sides(20, 30), "pad_size": None},
    ],
    "DINOv3ViT": [],
    "DPT": [
        {"size": sides(42), "keep_aspect_ratio": True, "ensure_multiple_of": 14},
        {"size": sides(30, 50), "keep_aspect_ratio": True},
        {"size": 30, "ensure_multiple_of": 8, "do_pad": True, "size_divisor": 8},
    ],
    "EfficientNet": [
        {"size": sides(24), "resample": 0, **MOMENTS},
        {"size": 30, "do_center_crop": True, "crop_size": 25, "include_top": False},
        {"size": 24, "rescale_offset": True, "rescale_factor": 1 / 127.5, "do_normalize": False},
    ],
    "Levit": [{"size": 28, "crop_size": 28}, {"size": sides(30), "crop_size": 27}],
    "MobileNetV1": [],
    "MobileNetV2": [{"size": edges(32), "crop_size": sides(27)}],
    "MobileViT": [
        {"size": 36, "crop_size": 32, "do_flip_channels": True, "resample": 2},
        {"size": 36, "crop_size": 32, "do_flip_channel_order": False, "do_normalize": True, **MOMENTS},
    ],
    "OwlViT": [{"size": [24, 30]}],
    "PoolFormer": [
        {"size": 27, "crop_size": 27, "do_resize_and_center_crop": True},
        {"size": sides(27), "crop_size": 27},
        {"size": sides(27, 36), "crop_size": sides(27, 36)},
    ],
    "Pvt": [],
    "RTDetr": [{"size": sides(24), **MOMENTS}],
    "Segformer": [{"size": 24, "do_center_crop": True, "crop_size": 20}, {"do_resize": False}],
    "Siglip": [{"size": sides(24), "do_convert_rgb": None}],
    "ViT": [{"size": 24, "resample": 1, "do_rescale": False}, {"size": 24, "do_normalize": False}],
    "Yolos": [{"size": 40, "max_size": 70}],
}
EXTRACTORS = {
    "with a mask": ({"return_attention_mask": True}, True),
    "with a mask that the model lacks": ({"return_attention_mask": True}, False),
    "with a mask that only the model asks for": ({"return_attention_mask": False}, True),
    "with no mask": ({"return_attention_mask": False, "padding_side": "right", "padding_value": 0.0}, False),
    "as it is": ({"do_normalize": False}, False),
}
WORDS = ["a", "good", "bad", "film", "very"]
BERT = (
    ["[PAD]", "[UNK]", "[CLS]", "[SEP]"],
    "[PAD]",
    tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2)),
)
FAIRSEQ = ["<s>", "<pad>", "</s>", "<unk>"], "<pad>"
ROBERTA = *FAIRSEQ, tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
XLM_R = (
    *FAIRSEQ,
    tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> </s> $B </s>", [("<s>", 0), ("</s>", 2)]
    ),
)
GPT_2 = ["<unk>", "b", "c", "<|endoftext|>"], "<|endoftext|>", None
STALE = {"truncation": {"max_length": 8, "strategy": "only_second"}, "padding": {"length": 8}}
# The model, its tokenizer, its rows of positions beyond a text's length, and what the file was saved with.
TOKENIZERS = {
    "BERT": ("bert", BERT, 0, {}),
    "BERT with stale lengths": ("bert", BERT, 0, STALE),
    "BERT cut on the left": ("bert", BERT, 0, {"truncation": {"max_length": 8, "direction": "left"}}),
    "BERT with a type for padding": (
        "bert",
        BERT,
        0,
        {"padding": {"pad_type_id": 1, "pad_to_multiple_of": 5}},
    ),
    "BERT with XLM-R's tokenizer": ("bert", XLM_R, 0, {}),
    "RoBERTa": ("roberta", ROBERTA, 2, {}),
    "XLM-R": ("xlm-roberta", XLM_R, 2, {}),
    "MPNet": ("mpnet", ROBERTA, 2, STALE),
    "GPT-2": ("gpt2", GPT_2, 0, {}),
    "GPT-2 padded on the left": ("gpt2", GPT_2, 0, {"padding": {"direction": "left"}}),
}


def rounded(values):
    return np.round(np.asarray(values, float), 4).tolist()


def pictures(folder):
    for family, variants in PROCESSORS.items():
        # The others resize with torchvision, which may differ from Pillow by a grey level.
        ending = "Pil" * hasattr(transformers, f"{family}ImageProcessorPil")
        # With its own defaults, MobileViT pads each picture, which is refused.
        for number, keys in enumerate([{}] * (family != "MobileViT") + variants):
            config = {"image_processor_type": f"{family}ImageProcessor", **keys}
            (folder / "preprocessor_config.json").write_text(json.dumps(config))
            processor = getattr(transformers, f"{family}ImageProcessor{ending}").from_pretrained(folder)
            made = [
                np.asarray(processor(Image.fromarray(recorded.noise(*size, 3)))["pixel_values"][0])
                for size in recorded.PICTURE_SIZES
            ]
            yield {
                "name": f"{family} {number}",
                "config": config,
                "by_pillow": bool(ending),
                "shapes": [each.shape for each in made],
                "spots": [rounded(recorded.spots(each)) for each in made],
            }


def clips(folder):
    for name, (keys, has_mask) in EXTRACTORS.items():
        config = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": 16000, **keys}
        (folder / "preprocessor_config.json").write_text(json.dumps(config))
        made = transformers.Wav2Vec2FeatureExtractor.from_pretrained(folder)(
            [recorded.clip(length) for length in recorded.CLIP_LENGTHS],
            sampling_rate=16000,
            padding="max_length",
            max_length=recorded.PADDED_CLIP,
            truncation=True,
            return_attention_mask=has_mask or None,
        )
        names = ["input_values", *["attention_mask"] * has_mask]
        yield {"name": name, "config": config, "inputs": {each: rounded(made[each]) for each in names}}


def texts(folder):
    for name, (kind, (special, pad, processor), spare, saved) in TOKENIZERS.items():
        words = {word: number for number, word in enumerate([*special, *WORDS])}
        unknown = next(word for word in special if "unk" in word.lower())
        made = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unknown))
        made.pre_tokenizer, made.post_processor = tokenizers.pre_tokenizers.Whitespace(), processor
        if "truncation" in saved:
            made.enable_truncation(**saved["truncation"])
        if "padding" in saved:
            made.enable_padding(pad_id=words[pad], pad_token=pad, **saved["padding"])
        made.save(path := str(folder / "tokenizer.json"))
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_file=path, pad_token=pad, model_max_length=recorded.POSITIONS
        )
        sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "hidden_size": 4, "vocab_size": len(words)}
        rows = recorded.POSITIONS + spare
        config = transformers.AutoConfig.for_model(
            kind, max_position_embeddings=rows, pad_token_id=words[pad], **sizes
        )
        model = transformers.AutoModel.from_config(config)
        yield {
            "name": name,
            "tokenizer": json.loads(made.to_str()),
            "rows": rows,
            "texts": encoded(tokenizer, model, recorded.TEXTS),
            "pairs": encoded(tokenizer, model, recorded.PAIRS),
        }


def encoded(tokenizer, model, samples):
    """With the positions that the model looks up when it is given none."""
    made = tokenizer(samples, padding=True, truncation=True, return_token_type_ids=True)
    ids, mask = torch.tensor(made["input_ids"]), torch.tensor(made["attention_mask"])
    if tokenizer.padding_side == "left":  # That is for generating, which counts from the first token.
        model, looked_up = transformers.AutoModelForCausalLM.from_config(model.config), []
        model.transformer.wpe.register_forward_pre_hook(lambda _, given: looked_up.append(given[0]))
        model.generate(ids, attention_mask=mask, max_new_tokens=1)
    else:
        table, looked_up = model.wpe if hasattr(model, "wpe") else model.embeddings.position_embeddings, []
        table.register_forward_pre_hook(lambda _, given: looked_up.append(given[0]))
        model(ids, attention_mask=mask)
    return dict(made) | {"position_ids": looked_up[0].expand_as(ids).tolist()}


def spectrograms(folder):
    for bins in (80, 128):
        extractor = transformers.WhisperFeatureExtractor(feature_size=bins, chunk_length=1)
        made = extractor(recorded.clip(recorded.SPOKEN_CLIP), sampling_rate=16000)["input_features"][0]
        values = [round(float(each), 5) for each in recorded.spots(made)]
        yield {
            "name": f"whisper-{bins}",
            "config": extractor.to_dict(),
            "shape": made.shape,
            "values": values,
        }


def main():
    for record in (pictures, clips, spectrograms, texts):
        with tempfile.TemporaryDirectory() as folder:
            lines = [json.dumps(case, separators=(",", ":")) + "\n" for case in record(Path(folder))]
        (recorded.FOLDER / f"{record.__name__}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
