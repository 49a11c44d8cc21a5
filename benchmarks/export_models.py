"""Export a detector, two speech models, a vision transformer and a text encoder over 2 GB, each with data.

    python benchmarks/export_models.py OUT --pictures FOLDER_OR_ZIP [detr] [whisper] [wav2vec2] [vit] [xlmr]

Writes OUT/NAME/model.onnx and .npz shards in OUT/NAME/calib and OUT/NAME/tune. Needs torch,
transformers, timm, onnx, pillow and scipy, and espeak-ng to speak Python's own manual.
"""

import argparse
import io
import re
import subprocess
import wave
import zipfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import scipy.signal
import torch
import transformers
from PIL import Image

SPLITS = {"calib": 32, "tune": 16}
SHARD_SAMPLES = 4
SAMPLES = sum(SPLITS.values())


class Outputs(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, features):
        result = self.model(features)
        return tuple(result[name] for name in self.names)


def write_workload(folder, model, name, samples, axes, outputs):
    start = 0
    for split, count in SPLITS.items():
        (folder / split).mkdir(parents=True, exist_ok=True)
        for first in range(start, start + count, SHARD_SAMPLES):
            np.savez(folder / split / f"{first:03d}.npz", **{name: samples[first : first + SHARD_SAMPLES]})
        start += count
    torch.onnx.export(
        Outputs(model, outputs).eval(),
        (torch.from_numpy(samples[:2]),),
        str(folder / "model.onnx"),
        input_names=[name],
        output_names=outputs,
        dynamic_axes={name: axes} | {output: {0: "batch"} for output in outputs},
        opset_version=17,
        dynamo=False,
    )


def read_pictures(source, mean, std):
    root = zipfile.Path(source) if source.suffix == ".zip" else source
    files, folders = [], [root]
    while folders:
        for entry in folders.pop().iterdir():
            (folders if entry.is_dir() else files).append(entry)
    files = sorted((file for file in files if file.suffix.lower() in (".jpg", ".jpeg", ".png")), key=str)
    chosen = files[:: len(files) // SAMPLES][:SAMPLES]
    pictures = [
        Image.open(io.BytesIO(file.read_bytes())).convert("RGB").resize((224, 224)) for file in chosen
    ]
    pixels = (np.stack(pictures) / 255 - mean) / std
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32)


def read_sentences():
    prose = " ".join(" ".join(topics.values()).split())
    return list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][A-Za-z, ]{80,300}\.", prose)))


def speak(text, voice):
    sound = subprocess.run(
        ["espeak-ng", "--stdout", "-v", voice], input=text.encode(), capture_output=True, check=True
    )
    with wave.open(io.BytesIO(sound.stdout)) as file:
        samples = np.frombuffer(file.readframes(30 * file.getframerate()), np.int16) / 32768
        return scipy.signal.resample_poly(samples, 16_000, file.getframerate())


def detr(folder, pictures):
    model = transformers.AutoModelForObjectDetection.from_pretrained(
        "facebook/detr-resnet-50", attn_implementation="eager"
    )
    samples = read_pictures(pictures, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    axes = {0: "batch", 2: "height", 3: "width"}
    write_workload(folder, model, "pixel_values", samples, axes, ["logits", "pred_boxes"])


def vit(folder, pictures):
    model = transformers.AutoModelForImageClassification.from_pretrained(
        "google/vit-base-patch16-224", attn_implementation="eager"
    )
    write_workload(folder, model, "pixel_values", read_pictures(pictures, 0.5, 0.5), {0: "batch"}, ["logits"])


def whisper(folder, pictures):
    name = "openai/whisper-tiny"
    model = transformers.WhisperModel.from_pretrained(name, attn_implementation="eager").encoder
    sentences = read_sentences()
    voices = ["en-us", "en-gb", "en-us+f3", "en-gb+f2"]
    sounds = [speak(" ".join(sentences[3 * n : 3 * n + 1 + n % 3]), voices[n % 4]) for n in range(SAMPLES)]
    extract = transformers.WhisperFeatureExtractor.from_pretrained(name)
    samples = np.float32(extract(sounds, sampling_rate=16_000)["input_features"])
    write_workload(folder, model, "input_features", samples, {0: "batch"}, ["last_hidden_state"])


def wav2vec2(folder, pictures):
    model = transformers.AutoModelForCTC.from_pretrained(
        "facebook/wav2vec2-base-960h", attn_implementation="eager"
    )
    sounds = np.stack([np.resize(speak(text, "en-us"), 32_000) for text in read_sentences()[:SAMPLES]])
    samples = np.float32((sounds - sounds.mean(1, keepdims=True)) / sounds.std(1, keepdims=True))
    write_workload(folder, model, "input_values", samples, {0: "batch", 1: "time"}, ["logits"])


def xlmr(folder, pictures):
    name = "FacebookAI/xlm-roberta-large"
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager", add_pooling_layer=False)
    tokenize = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenize(read_sentences()[:SAMPLES], padding="max_length", truncation=True, max_length=16)
    axes = {0: "batch", 1: "tokens"}
    write_workload(folder, model, "input_ids", np.int64(tokens["input_ids"]), axes, ["last_hidden_state"])


def main():
    exporters = {export.__name__: export for export in (detr, whisper, wav2vec2, vit, xlmr)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help="all by default")
    parser.add_argument("--pictures", type=Path, required=True, help=f"at least {SAMPLES} photographs")
    args = parser.parse_intermixed_args()
    for name in args.names or exporters:
        exporters[name](args.out / name, args.pictures)
        print(args.out / name)


if __name__ == "__main__":
    main()
