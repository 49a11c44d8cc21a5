"""The samples that export_models.py writes: photographs, sentences, speech and drawn text."""

import io
import re
import subprocess
import textwrap
import wave
import zipfile
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
import scipy.signal
from PIL import Image, ImageDraw, ImageFont, ImageOps


class Counts(NamedTuple):
    calib: int
    tune: int
    test: int


def spread(items, counts):
    """Evenly over all the items, in the order of the splits. Those for the test lie between the others."""
    seen = counts.calib + counts.tune
    step = len(items) // max(seen, counts.test)
    if step < 2:
        raise SystemExit(f"{2 * max(seen, counts.test)} different samples are needed, not {len(items)}")
    return items[::step][:seen] + items[step // 2 :: step][: counts.test]


def read_pictures(source, counts, side=224):
    root = zipfile.Path(source) if source.suffix == ".zip" else source
    files, folders = [], [root]
    while folders:
        for entry in folders.pop().iterdir():
            (folders if entry.is_dir() else files).append(entry)
    files = sorted((file for file in files if file.suffix.lower() in (".jpg", ".jpeg", ".png")), key=str)
    return [
        Image.open(io.BytesIO(file.read_bytes())).convert("RGB").resize((side, side))
        for file in spread(files, counts)
    ]


def normalised(pictures, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)):
    pixels = (np.stack(pictures) / 255 - mean) / std
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32)


def read_sentences(source, counts):
    lines = (line.rpartition("\t")[2].strip() for line in source.read_text().splitlines())
    return spread(list(dict.fromkeys(line for line in lines if len(line.split()) > 3)), counts)


def manual_sentences():
    prose = " ".join(" ".join(topics.values()).split())
    return list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][A-Za-z, ]{80,300}\.", prose)))


def speak(text, voice):
    sound = subprocess.run(
        ["espeak-ng", "--stdout", "-v", voice], input=text.encode(), capture_output=True, check=True
    )
    with wave.open(io.BytesIO(sound.stdout)) as file:
        samples = np.frombuffer(file.readframes(30 * file.getframerate()), np.int16) / 32768
        return scipy.signal.resample_poly(samples, 16_000, file.getframerate())


def captioned(picture, sentence, random):
    """The photograph, with the sentence's first lines on it."""
    page, font = picture.copy(), ImageFont.load_default(random.randint(14, 24))
    lines = "\n".join(textwrap.wrap(sentence, 20)[:4])
    corner = random.randint(4, 30), random.randint(4, page.height // 2)
    ink, outline = random.sample(["black", "white"], 2)
    ImageDraw.Draw(page).text(corner, lines, ink, font, spacing=10, stroke_width=1, stroke_fill=outline)
    return page


def text_line(picture, sentence, random):
    """A few words on a washed-out photograph, which gives the paper some grain."""
    words, font = textwrap.wrap(sentence, 22)[0], ImageFont.load_default(random.randint(18, 34))
    size = np.add(font.getbbox(words)[2:], 10).tolist()
    paper = Image.blend(
        Image.new("RGB", size, "white"), ImageOps.fit(picture, size), random.uniform(0.1, 0.4)
    )
    ImageDraw.Draw(paper).text((5, 2), words, (random.randint(0, 70),) * 3, font)
    return ImageOps.pad(paper, (320, 48), color="grey", centering=(0, 0.5))
