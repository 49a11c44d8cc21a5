"""The demo's model and data: a pretrained sentence encoder, and sentences from Python's own manual."""

import random
import re
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import CompiledTokenizer, Tokenizer

from calibrant.errors import CalibrantError

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
_SHARD_SENTENCES = 16
_SHARDS = {"calib": 16, "holdout": 8}


def prepare(folder: Path) -> None:
    """Write model.onnx, calib/ and holdout/."""
    try:
        model, vocabulary = (
            hf_hub_download(REPOSITORY, name) for name in ("onnx/model.onnx", "tokenizer.json")
        )
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        cause = str(error).partition("\n")[0]
        message = f"cannot download {REPOSITORY} from the Hugging Face hub ({cause}); check the network"
        raise CalibrantError("download_failed", message) from error
    shutil.copyfile(model, folder / "model.onnx")
    tokenizer, sentences = Tokenizer.from_file(vocabulary).compile(), iter(_sentences())
    for split, shards in _SHARDS.items():
        (folder / split).mkdir()
        for number in range(shards):
            _write_shard(
                folder / split / f"{number:03d}.npz",
                tokenizer,
                [next(sentences) for _ in range(_SHARD_SENTENCES)],
            )


def _sentences() -> list[str]:
    text = " ".join(" ".join(topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z][A-Za-z ,'-]{30,200}\.", text)))
    random.Random(0).shuffle(sentences)
    return sentences


def _write_shard(path: Path, tokenizer: CompiledTokenizer, sentences: list[str]) -> None:
    """Pad to the shard's own longest sentence, so that shards differ in length as real ones do."""
    encodings = [tokenizer.encode(sentence) for sentence in sentences]
    lengths = np.array([sum(encoding.attention_mask) for encoding in encodings])
    ids = np.zeros((len(sentences), lengths.max()), np.int64)
    for row, encoding, length in zip(ids, encodings, lengths, strict=True):
        row[:length] = encoding.ids[:length]
    mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
    np.savez(path, input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))
