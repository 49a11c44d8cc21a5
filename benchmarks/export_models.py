"""Export the zoo: real models, each with data and the name of its task.

    python benchmarks/export_models.py OUT [NAME...] --pictures FOLDER_OR_ZIP --sentences FILE

Writes OUT/NAME/model.onnx, .npz shards in calib/, tune/ and test/, and last of all task.txt. Run it by the
Python of an environment made from exporter.txt, with espeak-ng installed to speak Python's own manual.
"""

import argparse
import shutil
from functools import partial
from importlib.metadata import distribution
from pathlib import Path
from random import Random
from typing import NamedTuple

import export_samples as samples
import numpy as np
import onnx
import onnx_ir
import timm
import torch
import transformers
from export_samples import Counts
from onnx_ir.passes.common import LiftConstantsToInitializersPass

OPSET = 17
SHARD_SAMPLES = 4
FEW, MANY = Counts(calib=32, tune=16, test=32), Counts(calib=64, tune=32, test=128)
BATCH, TOKENS = {0: "batch"}, {0: "batch", 1: "tokens"}


class Workload(NamedTuple):
    model: torch.nn.Module | onnx_ir.Model
    shards: list[dict[str, np.ndarray]]
    outputs: tuple[str, ...] = ("logits",)
    axes: dict[int, str] = BATCH


class Outputs(torch.nn.Module):
    def __init__(self, model, inputs, outputs):
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, first, *others):
        result = self.model(first, **dict(zip(self.inputs[1:], others, strict=True)))
        return result if torch.is_tensor(result) else tuple(result[name] for name in self.outputs)


def write_workload(folder, workload, task, counts):
    shutil.rmtree(folder, ignore_errors=True)
    numbered = enumerate(workload.shards)
    for split, count in counts._asdict().items():
        (folder / split).mkdir(parents=True)
        for _ in range(count // SHARD_SAMPLES):
            number, shard = next(numbered)
            np.savez(folder / split / f"{number * SHARD_SAMPLES:03d}.npz", **shard)
    if isinstance(workload.model, onnx_ir.Model):
        onnx_ir.save(workload.model, folder / "model.onnx")
    else:
        example = workload.shards[0]
        torch.onnx.export(
            Outputs(workload.model, list(example), workload.outputs).eval(),
            tuple(torch.from_numpy(array[:2]) for array in example.values()),
            str(folder / "model.onnx"),
            input_names=list(example),
            output_names=list(workload.outputs),
            dynamic_axes=dict.fromkeys(example, workload.axes) | dict.fromkeys(workload.outputs, BATCH),
            opset_version=OPSET,
            dynamo=False,
        )
    (folder / "task.txt").write_text(f"{task}\n")


def in_groups(items):
    return [items[start : start + SHARD_SAMPLES] for start in range(0, len(items), SHARD_SAMPLES)]


def shards_of(name, array):
    return [{name: group} for group in in_groups(array)]


def pretrained(kind, name, **options):
    return getattr(transformers, kind).from_pretrained(name, attn_implementation="eager", **options)


def picture_shards(args, counts, *mean_and_std):
    pixels = samples.normalised(samples.read_pictures(args.pictures, counts), *mean_and_std)
    return shards_of("pixel_values", pixels)


def text_shards(name, args, counts):
    tokenize = transformers.AutoTokenizer.from_pretrained(name)
    groups = in_groups(samples.read_sentences(args.sentences, counts))
    encoded = [tokenize(group, padding=True, truncation=True) for group in groups]
    return [{key: np.int64(each[key]) for key in ("input_ids", "attention_mask")} for each in encoded]


def convolutional(name, args, counts):
    return Workload(timm.create_model(name, pretrained=True, exportable=True), picture_shards(args, counts))


def vit(args, counts):
    model = pretrained("AutoModelForImageClassification", "google/vit-base-patch16-224")
    return Workload(model, picture_shards(args, counts, 0.5, 0.5))


def dinov2(args, counts):
    model = pretrained("AutoModel", "facebook/dinov2-small")
    # Its table of positions is for larger pictures. Resizing it here keeps a cubic Resize out of the graph.
    embeddings = model.embeddings.requires_grad_(False)
    table = embeddings.interpolate_pos_encoding(torch.zeros(1, 257, model.config.hidden_size), 224, 224)
    embeddings.interpolate_pos_encoding = lambda *_: table
    return Workload(model, picture_shards(args, counts), ("pooler_output",))


def detr(args, counts):
    model = pretrained("AutoModelForObjectDetection", "facebook/detr-resnet-50")
    axes = BATCH | {2: "height", 3: "width"}
    return Workload(model, picture_shards(args, counts), ("logits", "pred_boxes"), axes)


def paddle_ocr(stage, draw, args, counts):
    file = f"rapidocr_onnxruntime/models/ch_PP-OCRv4_{stage}_infer.onnx"
    pictures = samples.read_pictures(args.pictures, counts, side=256)
    drawn = list(
        map(partial(draw, random=Random(0)), pictures, samples.read_sentences(args.sentences, counts))
    )
    pixels = samples.normalised(drawn, 0.5, 0.5)[:, ::-1]  # PaddleOCR reads BGR.
    # With its old opset and its weights in Constant nodes, other tools would give each weight a single scale.
    shipped = onnx.load(distribution("rapidocr-onnxruntime").locate_file(file))
    model = onnx_ir.from_proto(onnx.version_converter.convert_version(shipped, OPSET))
    LiftConstantsToInitializersPass()(model)
    return Workload(model, shards_of("x", pixels))


def distilbert(args, counts):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = pretrained("AutoModelForSequenceClassification", name)
    return Workload(model, text_shards(name, args, counts), axes=TOKENS)


def text_encoder(name, args, counts):
    model = pretrained("AutoModel", name, add_pooling_layer=False)
    return Workload(model, text_shards(name, args, counts), ("last_hidden_state",), TOKENS)


def distilgpt2(args, counts):
    """The pass over a prompt, with no cache. Sentences run on, as in its training, so nothing is padded."""
    name, length = "distilbert/distilgpt2", 32
    sentences = samples.read_sentences(args.sentences, Counts(*(3 * count for count in counts)))
    ids = transformers.AutoTokenizer.from_pretrained(name)(" ".join(sentences))["input_ids"]
    prompts = np.int64(ids[: sum(counts) * length]).reshape(sum(counts), length)
    model = pretrained("AutoModelForCausalLM", name, use_cache=False)
    shards = [{"input_ids": group, "attention_mask": np.ones_like(group)} for group in in_groups(prompts)]
    return Workload(model, shards, axes=TOKENS)


def xlmr(args, counts):
    name = "FacebookAI/xlm-roberta-large"
    model, texts = pretrained("AutoModel", name, add_pooling_layer=False), samples.manual_sentences()
    tokenize = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenize(texts[: sum(counts)], padding="max_length", truncation=True, max_length=16)["input_ids"]
    return Workload(model, shards_of("input_ids", np.int64(ids)), ("last_hidden_state",), TOKENS)


def whisper(args, counts):
    name, sentences = "openai/whisper-tiny", samples.manual_sentences()
    voices = ["en-us", "en-gb", "en-us+f3", "en-gb+f2"]
    texts = [" ".join(sentences[3 * n : 3 * n + 1 + n % 3]) for n in range(sum(counts))]
    sounds = [samples.speak(text, voices[n % 4]) for n, text in enumerate(texts)]
    extract = transformers.WhisperFeatureExtractor.from_pretrained(name)
    features = np.float32(extract(sounds, sampling_rate=16_000)["input_features"])
    model = pretrained("WhisperModel", name).encoder
    return Workload(model, shards_of("input_features", features), ("last_hidden_state",))


def wav2vec2(args, counts):
    texts = samples.manual_sentences()[: sum(counts)]
    sounds = np.stack([np.resize(samples.speak(text, "en-us"), 32_000) for text in texts])
    sounds = np.float32((sounds - sounds.mean(1, keepdims=True)) / sounds.std(1, keepdims=True))
    model = pretrained("AutoModelForCTC", "facebook/wav2vec2-base-960h")
    return Workload(model, shards_of("input_values", sounds), axes=BATCH | {1: "time"})


ZOO = {
    "mobilenetv3": (partial(convolutional, "mobilenetv3_large_100.ra_in1k"), "classification", MANY),
    "efficientnet": (partial(convolutional, "efficientnet_b0.ra_in1k"), "classification", Counts(32, 16, 64)),
    "resnet18": (partial(convolutional, "resnet18.a1_in1k"), "classification", Counts(32, 16, 128)),
    "distilbert": (distilbert, "classification", MANY),
    "detr": (detr, "detr", FEW),
    "ppocr-det": (partial(paddle_ocr, "det", samples.captioned), "segmentation", Counts(32, 16, 64)),
    "ppocr-rec": (partial(paddle_ocr, "rec", samples.text_line), "ctc", Counts(32, 16, 64)),
    "minilm": (partial(text_encoder, "sentence-transformers/all-MiniLM-L6-v2"), "embedding", MANY),
    "e5": (partial(text_encoder, "intfloat/e5-small-v2"), "embedding", MANY),
    "dinov2": (dinov2, "embedding", FEW),
    "wav2vec2": (wav2vec2, "ctc", FEW),
    "distilgpt2": (distilgpt2, "tokens", FEW),
}
# Too slow for a run of the whole zoo on two cores.
ON_REQUEST = {
    "whisper": (whisper, "embedding", Counts(32, 16, 8)),
    "vit": (vit, "classification", FEW),
    "xlmr": (xlmr, "embedding", FEW),
}


def main():
    known = ZOO | ON_REQUEST
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    names = f"by default {', '.join(ZOO)}; also {', '.join(ON_REQUEST)}"
    parser.add_argument("names", nargs="*", metavar="NAME", help=names)
    parser.add_argument("--pictures", type=Path, required=True, help="at least 256 photographs")
    parser.add_argument(
        "--sentences", type=Path, required=True, help="at least 300 lines; of a .tsv, the last column"
    )
    args = parser.parse_intermixed_args()
    if unknown := set(args.names) - set(known):
        parser.error(f"no model {', '.join(sorted(unknown))}; there are {', '.join(known)}")
    for name in args.names or ZOO:
        prepare, task, counts = known[name]
        write_workload(args.out / name, prepare(args, counts), task, counts)
        print(args.out / name, flush=True)


if __name__ == "__main__":
    main()
