"""What the tests and `benchmarks/record_transformers.py` both feed, and which values are kept."""

import json
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parents[1] / "fixtures" / "transformers"
PICTURE_SIZES = [(37, 58), (61, 30), (23, 23)]
CLIP_LENGTHS = [25, 60]
PADDED_CLIP = 40
SPOKEN_CLIP = 14_000
POSITIONS = 32
TEXTS = ["a good film", "bad", "very " * 20 + "good bad " * 10 + "film"]
PAIRS = [("a good film", "very bad"), ("good " * 30, "a film " * 8)]


def noise(*shape):
    """Bytes that no release of NumPy changes."""
    places = np.arange(np.prod(shape), dtype=np.uint64)
    return ((places**2 * 2654435761 + places * 40503) // 4099 % 256).astype(np.uint8).reshape(shape)


def clip(length):
    return np.float32(noise(length)) / 256 - np.float32(0.3)


def spots(values):
    """Of noise, a few values are enough to show a shift by one pixel."""
    return values.ravel()[np.linspace(0, values.size - 1, 14).astype(int)]


def recorded(kind):
    return {
        case["name"]: case for case in map(json.loads, (FOLDER / f"{kind}.jsonl").read_text().splitlines())
    }
